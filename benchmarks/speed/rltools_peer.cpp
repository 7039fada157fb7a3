// RLtools' PPO on its own Pendulum. rltools_peer.py defines the sizes, which RLtools fixes when it is compiled.
#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/nn/layers/standardize/operations_generic.h>
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>

#include <memory>

namespace rlt = rl_tools;
namespace ppo = rlt::rl::algorithms::ppo;

using Device = rlt::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Types = rlt::numeric_types::Policy<float>;
using Pendulum = rlt::rl::environments::Pendulum<rlt::rl::environments::pendulum::Specification<float, Index>>;

// The networks are 64 × 64 by default.
struct Settings : ppo::loop::core::DefaultParameters<Types, Index, Pendulum> {
    static constexpr auto ACTOR_ACTIVATION_FUNCTION = rlt::nn::activation_functions::WORK_ACTIVATION;
    static constexpr auto CRITIC_ACTIVATION_FUNCTION = ACTOR_ACTIVATION_FUNCTION;
    static constexpr Index EPISODE_STEP_LIMIT = 200;
    static constexpr Index N_ENVIRONMENTS = WORK_NUM_ENVS;
    static constexpr Index ON_POLICY_RUNNER_STEPS_PER_ENV = WORK_ROLLOUT_LENGTH;
    static constexpr Index BATCH_SIZE = WORK_BATCH_SIZE;
    struct OPTIMIZER_PARAMETERS : rlt::nn::optimizers::adam::DEFAULT_PARAMETERS_TENSORFLOW<Types> {
        static constexpr float ALPHA = WORK_LEARNING_RATE;
    };
    struct PPO_PARAMETERS : ppo::DefaultParameters<Types, Index, BATCH_SIZE> {
        static constexpr Index N_EPOCHS = WORK_NUM_EPOCHS;
        static constexpr float INITIAL_ACTION_STD = 1;
    };
};

using Config = ppo::loop::core::Config<Types, Index, Device::SPEC::RANDOM::ENGINE<>, Pendulum, Settings>;

// Trains from scratch, and returns the mean reward of a step in the last rollout.
extern "C" float train(int updates) {
    Device device;
    auto state = std::make_unique<Config::State<Config>>();
    rlt::malloc(device, *state);
    rlt::init(device, *state, 0);
    for (int update = 0; update < updates; update++) rlt::step(device, *state);
    float reward = rlt::mean(device, state->on_policy_runner_dataset.rewards);
    rlt::free(device, *state);
    return reward;
}
