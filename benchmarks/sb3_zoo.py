"""Score agents of Stable-Baselines3 as exported TorchScript files, with nothing but PyTorch and Gymnasium.

    python -m benchmarks.sb3_zoo FOLDER

FOLDER has a folder named ALGORITHM-ENV for each agent, such as `ppo-Acrobot-v1`, with its zip and any
`vecnormalize.pkl` somewhere below, as in the RL Zoo. Episode k starts from the seed k.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch

import export

NEWER = {"HalfCheetah-v3": "HalfCheetah-v4", "Hopper-v3": "Hopper-v4", "Walker2d-v3": "Walker2d-v4"}
"""Gymnasium has dropped the MuJoCo tasks that the zoo used."""
EPISODES, MUJOCO_EPISODES = 30, 5


def episode_return(module: torch.jit.ScriptModule, env: gymnasium.Env, seed: int) -> float:
    obs, total, ended = env.reset(seed=seed)[0], 0.0, False
    while not ended:
        obs, reward, terminated, truncated, _ = env.step(module(torch.as_tensor(obs)[None])[0].numpy())
        total, ended = total + float(reward), terminated or truncated
    return total


def score(folder: Path) -> str:
    """A row of the table."""
    name = folder.name.partition("-")[2]
    policy = export.load(next(folder.rglob("*.zip")), normalizer=next(folder.rglob("vecnormalize.pkl"), None))
    with tempfile.TemporaryDirectory() as temporary:
        module = torch.jit.load(export.save(policy, Path(temporary, "policy.pt")).path)
    with gymnasium.make(NEWER.get(name, name)) as env, torch.no_grad():
        returns = [episode_return(module, env, seed) for seed in range(MUJOCO_EPISODES if name in NEWER else EPISODES)]
    return f"| `{folder.name}` | {np.mean(returns):,.1f} ± {np.std(returns):,.1f} | {len(returns)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    agents = sorted(path for path in parser.parse_args().folder.iterdir() if path.is_dir())
    torch.set_num_threads(1)
    print("| Agent | Return of the exported file | Episodes |\n|---|---|---|")
    for folder in agents:
        print(score(folder), flush=True)


if __name__ == "__main__":
    main()
