# TORCH is an unpacked libtorch, or by default the one inside the torch package of PYTHON.
PYTHON ?= python
TORCH ?= $(shell "$(PYTHON)" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")

act: act.cpp
	$(CXX) -std=c++20 $(CXXFLAGS) $< -o $@ -isystem "$(TORCH)/include" -L"$(TORCH)/lib" -Wl,-rpath,"$(TORCH)/lib" \
		-ltorch -ltorch_cpu -lc10
