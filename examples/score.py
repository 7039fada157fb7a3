"""Score an exported TorchScript policy in Gymnasium. It needs torch and gymnasium, and nothing of jaxrl.

python examples/score.py policy.pt CartPole-v1
"""

import argparse
import warnings
from typing import Any

import gymnasium
import torch


def batch_of_one(value: Any) -> Any:
    """An observation as tensors [1, ...], in a dict or a tuple as its space is."""
    if isinstance(value, dict):
        return {key: batch_of_one(part) for key, part in value.items()}
    return tuple(map(batch_of_one, value)) if isinstance(value, tuple) else torch.as_tensor(value)[None]


def only_row(action: Any) -> Any:
    """The inverse of `batch_of_one`."""
    if isinstance(action, dict):
        return {key: only_row(part) for key, part in action.items()}
    return tuple(map(only_row, action)) if isinstance(action, tuple) else action.numpy()[0]


@torch.no_grad()
def play(policy: Any, env: gymnasium.Env, seed: int) -> float:
    """The return of one episode."""
    obs, info = env.reset(seed=seed)
    memory = policy.initial_memory(1) if hasattr(policy, "initial_memory") else None
    total, ended = 0.0, False
    while not ended:
        mask = batch_of_one(info["action_mask"]) if "action_mask" in info else None
        if memory is None:
            action = policy(batch_of_one(obs), mask)
        else:
            action, memory = policy(batch_of_one(obs), memory, mask)
        obs, reward, terminated, truncated, info = env.step(only_row(action))
        total, ended = total + float(reward), terminated or truncated
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="a TorchScript file of the torch target")
    parser.add_argument("env", help="a Gymnasium id")
    parser.add_argument("--episodes", type=int, default=20, help="they are reset with the seeds 0, 1, 2, ...")
    arguments = parser.parse_args()
    if arguments.episodes < 1:
        parser.error("--episodes must be at least 1")
    warnings.filterwarnings("ignore", "`torch.jit")  # TorchScript is deprecated upstream, and works.
    policy = torch.jit.load(arguments.file)
    with gymnasium.make(arguments.env) as env:
        returns = [play(policy, env, seed) for seed in range(arguments.episodes)]
    print(f"{arguments.env}: mean return {sum(returns) / len(returns):.2f} over {len(returns)} episodes")


if __name__ == "__main__":
    main()
