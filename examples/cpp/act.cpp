// Runs a TorchScript file of the `torch` target whose observation is one vector.
// Each line of input is an observation, and each line of output its action. An empty line starts an episode.
//
//     make && echo "0.1 0 -0.05 0" | ./act policy.pt

#include <torch/script.h>

#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// The numbers in `line`, as a batch of one: [1, D].
torch::Tensor parse(const std::string& line) {
    std::istringstream stream(line);
    const std::vector<float> numbers(std::istream_iterator<float>(stream), {});
    if (!stream.eof()) throw std::runtime_error("Not a line of numbers: " + line);
    return torch::tensor(numbers).unsqueeze(0);
}

void write_line(const torch::Tensor& action) {
    const auto numbers = action.flatten().to(torch::kFloat64);
    for (int64_t index = 0; index < numbers.numel(); ++index) {
        std::cout << (index ? " " : "") << numbers[index].item<double>();
    }
    std::cout << std::endl;
}

void act(const std::string& path) {
    c10::InferenceMode without_gradients;
    auto policy = torch::jit::load(path);
    const bool remembers = policy.find_method("initial_memory").has_value();
    c10::IValue memory;  // None starts an episode.

    for (std::string line; std::getline(std::cin, line);) {
        if (line.find_first_not_of(" \t\r") == std::string::npos) {
            memory = {};
        } else if (remembers) {
            const auto result = policy.forward({parse(line), memory}).toTuple();
            write_line(result->elements()[0].toTensor());
            memory = result->elements()[1];
        } else {
            write_line(policy.forward({parse(line)}).toTensor());
        }
    }
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 2) {
        std::cerr << "Usage: act POLICY.pt < observations\n";
        return 2;
    }
    std::cout.precision(9);  // Enough to tell any two floats apart.
    try {
        act(argv[1]);
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
