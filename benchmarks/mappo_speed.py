"""MAPPO's speed on simple_spread beside JaxMARL's, with the same networks, batches and updates.

    python -m venv .venv-jaxmarl
    .venv-jaxmarl/bin/pip install jaxmarl==0.2.0 optax distrax jax==0.10.2
    python -m benchmarks.mappo_speed .venv-jaxmarl/bin/python JaxMARL/baselines/MAPPO/mappo_rnn_mpe.py

JaxMARL's package has its envs but not its algorithms, so the second argument is the script in a checkout of it. The
script runs with the networks of this file in place of its own, and without its logging. Each side has a process of its
own and all cores, and they take turns. Rates leave out compiling. A step is one of an env, for all three agents.
"""

import argparse
import contextlib
import importlib.util
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

ROLLOUT_LENGTH, EPOCHS, MINIBATCHES, LEARNING_RATE, CLIP_RANGE = 128, 4, 4, 2e-3, 0.2


class Work(NamedTuple):
    num_envs: int
    hidden: tuple[int, ...]
    activation: str
    memory_size: int
    updates: int

    @property
    def steps(self) -> int:
        return self.updates * self.num_envs * ROLLOUT_LENGTH


WORKLOADS = {
    "small": Work(16, (64, 64), "tanh", 0, updates=40),
    "wide": Work(128, (64, 64), "tanh", 0, updates=6),
    "gru": Work(16, (128,), "relu", 128, updates=4),
}


def ours(work: Work) -> Callable[[], object]:
    import jaxrl

    jaxrl.use_all_cores()
    agent = jaxrl.ppo.multiagent(
        "simple_spread",
        network=jaxrl.Network(
            work.hidden, work.activation, work.memory_size, memory_cell="gru" if work.memory_size else "lstm"
        ),
        num_envs=work.num_envs,
        rollout_length=ROLLOUT_LENGTH,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=jaxrl.schedules.Linear(LEARNING_RATE),
        value_clip_range=CLIP_RANGE,
    )
    return lambda: jaxrl.train(agent, work.steps, progress=False, log_every=work.steps)


def jaxmarl(work: Work, path: Path) -> Callable[[], object]:
    import distrax
    import flax.linen as nn
    import jax
    import jax.experimental

    sys.modules.update({name: mock.MagicMock() for name in ("wandb", "hydra", "omegaconf")})
    vars(jax.experimental)["io_callback"] = lambda *_: None
    spec: Any = importlib.util.spec_from_file_location("peer", path)
    script: Any = sys.modules.setdefault("peer", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(script)

    class Network(nn.Module):
        """An actor with so many `choices`, or else a critic."""

        choices: int = 0
        config: Any = None

        @nn.compact
        def __call__(self, memory: Any, inputs: Any) -> Any:
            values, starts = inputs
            for width in work.hidden:
                values = getattr(nn, work.activation)(nn.Dense(width)(values))
            if work.memory_size:
                memory, values = script.ScannedRNN()(memory, (values, starts))
            outputs = nn.Dense(self.choices or 1)(values)
            return memory, distrax.Categorical(outputs) if self.choices else outputs[..., 0]

    script.ActorRNN = script.CriticRNN = Network
    config = {"ENV_NAME": "MPE_simple_spread_v3", "ENV_KWARGS": {}, "TOTAL_TIMESTEPS": work.steps}
    config |= {"NUM_ENVS": work.num_envs, "NUM_STEPS": ROLLOUT_LENGTH, "GRU_HIDDEN_DIM": work.memory_size or 2}
    config |= {"UPDATE_EPOCHS": EPOCHS, "NUM_MINIBATCHES": MINIBATCHES, "LR": LEARNING_RATE, "ANNEAL_LR": True}
    config |= {"GAMMA": 0.99, "GAE_LAMBDA": 0.95, "CLIP_EPS": CLIP_RANGE, "SCALE_CLIP_EPS": False}
    config |= {"ENT_COEF": 0.01, "VF_COEF": 0.5, "MAX_GRAD_NORM": 0.5}
    key = jax.random.PRNGKey(0)
    train = jax.jit(script.make_train(config)).lower(key).compile()
    return lambda: jax.block_until_ready(train(key))


def serve(trainer: Callable[[], object]) -> None:
    """Train once to warm up, and then once for each line of input. Each time, print the seconds."""
    while True:
        began = time.perf_counter()
        trainer()
        print(f"seconds {time.perf_counter() - began}", flush=True)
        if not sys.stdin.readline():
            return


@contextlib.contextmanager
def worker(python: object, *arguments: object) -> Iterator[Callable[[], float]]:
    """A function that gives the seconds of the next training. The first is the warm-up, which has begun already."""
    command = list(map(str, [python, "-m", "benchmarks.mappo_speed", *arguments]))
    process: Any
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        asked = []

        def seconds() -> float:
            process.stdin.write("\n" if asked else "")
            asked.append(True)
            reply = next((line for line in process.stdout if line.startswith("seconds ")), None)
            return float(reply.split()[1]) if reply else sys.exit(f"{' '.join(command)} failed.")

        yield seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path, help="the Python that has JaxMARL")
    parser.add_argument("script", type=Path, help="JaxMARL's mappo_rnn_mpe.py")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--serve", choices=("jaxrl", "jaxmarl"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for path in (arguments.python, arguments.script):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")
    if arguments.serve:
        work = WORKLOADS[arguments.workloads[0]]
        serve(ours(work) if arguments.serve == "jaxrl" else jaxmarl(work, arguments.script))
        return

    print("| Workload | jaxrl, steps/s | JaxMARL, steps/s | Ratio | Each turn |\n|---|---|---|---|---|")
    for name in arguments.workloads:
        common = arguments.python, arguments.script, "--workloads", name, "--serve"
        with worker(sys.executable, *common, "jaxrl") as own, worker(arguments.python, *common, "jaxmarl") as peer:
            _, *turns = [(own(), peer()) for _ in range(1 + arguments.turns)]
        rates = [f"{WORKLOADS[name].steps / statistics.median(side):,.0f}" for side in zip(*turns, strict=True)]
        ratios = [theirs / mine for mine, theirs in turns]
        cells = name, *rates, f"{statistics.median(ratios):.2f}×", ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
