"""Compile training for an H100 without one, and count what an update launches. Nothing is run or timed.

    make gpu-counts    # all workloads; ARGS="small maddpg" picks some

It reads XLA's own dumps and uses private parts of JAX, so it is pinned to jax 0.11.2. XLA does not autotune here.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

JAX_VERSION = "0.11.2"
CARD = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.12.0"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 12 patch: 0 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
WORKLOADS: dict[str, tuple[str, str, dict[str, Any], int]] = {
    "small": ("ppo", "CartPole-v1", {}, 1),
    "wide": ("ppo", "CartPole-v1", {"num_envs": 1024, "rollout_length": 32, "num_minibatches": 8}, 1),
    "sweep": ("ppo", "CartPole-v1", {}, 2048),
    "normalized": (
        "ppo",
        "Pendulum-v1",
        {"normalize_observations": True, "normalize_rewards": True, "target_kl": 0.02},
        1,
    ),
    "maddpg": ("maddpg", "simple_spread", {}, 1),
    "sac": ("sac", "Pendulum-v1", {}, 1),
    "sac-discrete": ("sac", "CartPole-v1", {}, 1),
    "td3": ("td3", "Pendulum-v1", {}, 1),
    "mappo": ("mappo", "simple_spread", {}, 1),
    "imitation": ("ppo", "Pendulum-v1", {}, 1),
}
"""The algorithm, the env, the settings and the number of seeds. "imitation" also gets GAIL, RND and cloning."""


class Counts(NamedTuple):
    """Of one call. A loop of unknown length counts as one pass, and every branch of a conditional counts.

    Attributes:
        launches: by the host, of a CUDA graph or of a kernel or a copy outside any graph.
        kernels: kernels and copies on the device, inside graphs too.
        waits: loops of unknown length and conditionals, for which the host waits for the device.
    """

    launches: int
    kernels: int
    waits: int


def read_thunks(thunks: str, loop_lengths: dict[int, int]) -> Counts:
    """Count XLA's sequence of thunks. `loop_lengths` has the passes of each loop of known length, by its thunk's id."""
    launches = kernels = waits = 0
    around = [(-1, 1, False)]  # For each open thunk: its indent, how often its content runs, and whether in a graph.
    in_condition = False
    for line in thunks.splitlines():
        in_condition = line.rstrip().endswith("condition:") or (in_condition and not line.rstrip().endswith("body:"))
        if in_condition or not (found := re.match(r"( *)(\d+): k(\w+)", line)):
            continue
        indent, number, kind = len(found[1]), int(found[2]), found[3]
        while around[-1][0] >= indent:
            around.pop()
        _, times, in_graph = around[-1]
        length = loop_lengths.get(number) if kind == "While" else None
        around.append((indent, times * (length or 1), in_graph or kind == "CommandBuffer"))
        if kind in ("While", "Conditional"):
            waits += times * (length is None and not in_graph)
        elif kind == "CommandBuffer":
            launches += times
        elif kind not in ("AsyncStart", "AsyncDone", "Sequential", "DynamicSliceFusion"):
            kernels, launches = kernels + times, launches + times * (not in_graph)
    return Counts(launches, kernels, waits)


def pretend() -> Any:
    """A card that can be compiled for. JAX must not have started, and the library then takes its forms for a GPU."""
    cuda = next(Path(sys.prefix).glob("lib/*/site-packages/nvidia/cu13"), None)
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PATH"] = f"{cuda}/bin{os.pathsep}{os.environ['PATH']}"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_cuda_data_dir={cuda}"
    import jax
    from jax._src import xla_bridge

    if cuda is None or jax.__version__ != JAX_VERSION:
        sys.exit(f"This needs jax {JAX_VERSION} with its CUDA plugin; `make gpu-counts` installs them.")
    jax.devices()
    jax.default_backend = lambda: "gpu"
    topology = xla_bridge._topology_factories["cuda"]("", target_config=CARD, topology="1x1x1")
    return topology._make_compile_only_devices()[0]


def program(name: str, card: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """What `train` or `sweep` calls for each update of a workload, and the shapes of its arguments."""
    import functools

    import jax
    import numpy as np

    from jaxrl import addons
    from jaxrl.core import builders, stepping
    from jaxrl.training import engines
    from jaxrl.training.history import Tally

    algorithm, env, settings, seeds = WORKLOADS[name]
    if name == "imitation":
        steps = addons.Demonstrations(np.zeros((5000, 3)), np.zeros((5000, 1)))
        settings = {"addons": {"gail": addons.GAIL(steps), "rnd": addons.RND(), "bc": addons.BehaviorCloning(steps)}}
    agent = builders.build(builders.class_of(algorithm), env, settings).with_horizon(10**6)
    state = stepping.state_shapes(agent)
    arguments = jax.eval_shape(lambda *same: same, agent, state, Tally.empty(len(engines.metric_names(agent, state))))
    if seeds == 1:
        return engines.run_updates, (*arguments, jax.ShapeDtypeStruct((), np.int32))
    stacked = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((seeds, *leaf.shape), leaf.dtype), arguments)
    mesh = jax.sharding.Mesh(np.array([card]), (engines.RUNS,))
    return functools.partial(engines.run_many, mesh=mesh), (*stacked, jax.ShapeDtypeStruct((), np.int32))


def measure(name: str, card: Any, folder: Path) -> str:
    """The row of a workload. XLA's files go to `folder`."""
    import jax

    function, shapes = program(name, card)
    on_card = jax.sharding.SingleDeviceSharding(card)
    placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=on_card), shapes)
    lowered = jax.jit(function, donate_argnums=1).lower(*placed)
    began = time.process_time()
    compiled = lowered.compile({"xla_dump_to": str(folder)})
    seconds, memory = time.process_time() - began, compiled.memory_analysis()
    thunks, metadata = (
        max(folder.glob(f"*{kind}.txt")).read_text() for kind in ("thunk_sequence_after_thunk_passes", "thunk_metadata")
    )
    lengths = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', compiled.as_text()))
    ids = re.findall(r'profile_annotation: "([^"]*)"\s+thunk_id: (\d+)', metadata)
    counts = read_thunks(thunks, {int(number): int(lengths[loop]) for loop, number in ids if loop in lengths})
    cells = [name, *(f"{count:,}" for count in counts), f"{seconds:.0f}", f"{memory.temp_size_in_bytes / 1e6:,.1f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"among {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--dump", type=Path, help="keep XLA's files in this folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    card = pretend()
    print("| One update | Host launches | Kernels | Host waits | CPU seconds to compile | Temporary MB |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads or WORKLOADS:
            print(measure(name, card, (arguments.dump or Path(scratch)) / name), flush=True)


if __name__ == "__main__":
    main()
