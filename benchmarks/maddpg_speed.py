"""MADDPG's speed on simple_spread beside AgileRL's on mpe2, its cost against the buffer's size, and its peak memory.

    python -m venv .venv-agilerl
    .venv-agilerl/bin/pip install torch==2.13.0 agilerl==2.58.0 peft==0.21.0 transformers==5.14.1 mpe2==1.2.0
    python -m benchmarks.maddpg_speed --peer-python .venv-agilerl/bin/python

Both sides step 16 envs, and every 100 env steps update three critics and three actors on 256 rows. Rates leave out
start-up and compiling. Ours are taken with the buffer full. Each measurement has a process of its own.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

NUM_ENVS, BATCH_SIZE, UPDATE_PERIOD = 16, 256, 100
TIMED_STEPS = 100_000


def ours(capacity: int) -> dict[str, Any]:
    """Fill the buffer and go on, through `jaxrl.train` with checkpoints."""
    import jax
    import numpy as np

    import jaxrl

    sizes = {"num_envs": NUM_ENVS, "batch_size": BATCH_SIZE, "update_period": UPDATE_PERIOD, "buffer_size": capacity}
    agent, timed = jaxrl.maddpg.standard("simple_spread", **sizes), min(TIMED_STEPS, 20 * capacity)
    with tempfile.TemporaryDirectory() as folder:
        options = {"progress": False, "log_every": timed // 5, "checkpoint_seconds": 15}
        run = jaxrl.train(agent, capacity + timed, out=Path(folder, "run"), **options)
    learners = run.state.learners
    return {
        "steps_per_second": float(np.median(run.metrics["steps_per_second"][-4:])),
        "weights": sum(leaf.size for leaf in jax.tree.leaves([learners.actors[0].params, learners.critics[0].params])),
        "buffer_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(run.state.replay)),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        "version": f"jax {jax.__version__} on {jax.devices()[0].device_kind}",
    }


class InOneProcess:
    """The part of a vector env that the peer's loop uses. All of mpe2's episodes end at the same step."""

    def __init__(self, makers: list[Any]) -> None:
        self.envs = [make() for make in makers]

    def reset(self) -> list[Any]:
        return self._stacked([env.reset()[:1] for env in self.envs])

    def step(self, actions: dict[str, Any]) -> list[Any]:
        results = [env.step({name: own[k] for name, own in actions.items()})[:3] for k, env in enumerate(self.envs)]
        obs, *rest = self._stacked(results)
        return [obs if self.envs[0].agents else self.reset()[0], *rest]

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _stacked(self, results: list[Any]) -> list[Any]:
        import numpy as np

        columns = zip(*results, strict=True)
        return [{name: np.array([row[name] for row in column]) for name in column[0]} for column in columns]


def agilerl(seconds: float) -> dict[str, Any]:
    """The steps of AgileRL's off-policy loop, with its own vector env and with all envs in one process."""
    from importlib.metadata import version

    import torch
    from agilerl.algorithms import MADDPG
    from agilerl.components.data import MultiAgentTransition, transition_to_tensordict
    from agilerl.components.replay_buffer import ReplayBuffer
    from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
    from mpe2.simple_spread_v4 import parallel_env

    probe, layer = parallel_env(), {"hidden_size": [64], "layer_norm": False}
    names = probe.possible_agents
    spaces = [list(map(space, names)) for space in (probe.observation_space, probe.action_space)]
    network = {"latent_dim": 16, "encoder_config": layer | {"hidden_size": [16]}, "head_config": layer}
    agent = MADDPG(*spaces, names, batch_size=BATCH_SIZE, vect_noise_dim=NUM_ENVS, net_config=network)

    def rate(envs: Any) -> float:
        memory, obs, steps, began = ReplayBuffer(100_000), envs.reset()[0], 0, None
        while began is None or time.perf_counter() - began[0] < seconds:
            action, raw_action = agent.get_action(obs)
            next_obs, reward, terminated, *_ = envs.step(action)
            fields = {"obs": obs, "action": raw_action, "reward": reward, "next_obs": next_obs, "done": terminated}
            transition = transition_to_tensordict(MultiAgentTransition(**fields))
            transition.batch_size = torch.Size([NUM_ENVS])
            memory.add(transition)
            obs, steps = next_obs, steps + NUM_ENVS
            if steps >= BATCH_SIZE and steps % UPDATE_PERIOD < NUM_ENVS:
                agent.learn(memory.sample(BATCH_SIZE))
                began = began or (time.perf_counter(), steps)
        took = time.perf_counter() - began[0]
        envs.close()
        return (steps - began[1]) / took

    rates = {kind.__name__: rate(kind([parallel_env] * NUM_ENVS)) for kind in (AsyncPettingZooVecEnv, InOneProcess)}
    networks = [next(iter(group.values())) for group in (agent.actors, agent.critics)]
    return {
        "steps_per_second": max(rates.values()),
        "rates": rates,
        "weights": sum(weight.numel() for network in networks for weight in network.parameters()),
        "version": f"AgileRL {version('agilerl')}, torch {torch.__version__}",
    }


def measure(python: str, side: str, argument: float) -> dict[str, Any]:
    command = [python, "-m", "benchmarks.maddpg_speed", "--one", side, str(argument)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", type=Path, help="the Python that has AgileRL; without it the peer is missing")
    parser.add_argument("--capacities", type=int, nargs=2, default=[10_000, 1_000_000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--peer-seconds", type=float, default=6.0, help="for each kind of vector env")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/maddpg-speed.json"))
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        side, argument = arguments.one
        print(json.dumps(ours(int(argument)) if side == "ours" else agilerl(float(argument))))
        return
    if arguments.peer_python and not arguments.peer_python.is_file():
        parser.error(f"--peer-python {arguments.peer_python} does not exist")

    peer = arguments.peer_python and measure(str(arguments.peer_python.absolute()), "agilerl", arguments.peer_seconds)
    results = {capacity: measure(sys.executable, "ours", capacity) for capacity in arguments.capacities}
    print("| MADDPG | Weights of an agent | Steps/s | Against AgileRL | Peak memory | 1 GB + 1.5 × buffer |")
    print("|---|---|---|---|---|---|")
    for capacity, own in results.items():
        ratio = f"{own['steps_per_second'] / peer['steps_per_second']:.1f}×" if peer else "AgileRL is missing"
        cells = [f"jaxrl, buffer of {capacity:,}", f"{own['weights']:,}", f"{own['steps_per_second']:,.0f}", ratio]
        cells += [f"{size / 1e9:.2f} GB" for size in (own["peak_bytes"], 1e9 + 1.5 * own["buffer_bytes"])]
        print(f"| {' | '.join(cells)} |")
    if peer:
        print(f"| {peer['version']} | {peer['weights']:,} | {peer['steps_per_second']:,.0f} | | | |")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps({"format": 1, "jaxrl": results, "agilerl": peer}, indent=2))


if __name__ == "__main__":
    main()
