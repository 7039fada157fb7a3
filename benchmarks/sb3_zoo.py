"""Score agents of Stable-Baselines3 as exported TorchScript files, with nothing but PyTorch and Gymnasium.

    python -m benchmarks.sb3_zoo FOLDER

FOLDER has a folder named ALGORITHM-ENV for each agent, such as `ppo-Acrobot-v1`, with its zip and any
`vecnormalize.pkl` somewhere below, as in the RL Zoo. Episode k starts from the seed k.

With `--train-on`, each agent of SAC, TD3 or DDPG is trained on here instead, once with its critics and once without.
"""

import argparse
import functools
import json
import tempfile
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import torch

import export
import jaxrl
from jaxrl import sac, td3

NEWER = {"HalfCheetah-v3": "HalfCheetah-v4", "Hopper-v3": "Hopper-v4", "Walker2d-v3": "Walker2d-v4"}
"""Gymnasium has dropped the MuJoCo tasks that the zoo used."""
EPISODES, MUJOCO_EPISODES = 30, 5
BUILDERS = {
    "sac": sac.standard,
    "td3": td3.standard,
    "ddpg": functools.partial(td3.standard, num_critics=1, policy_delay=1, target_noise=0.0),
}
FURTHER_STEPS, EVAL_EVERY = 3000, 200


def episode_return(module: torch.jit.ScriptModule, env: gymnasium.Env, seed: int) -> float:
    obs, total, ended = env.reset(seed=seed)[0], 0.0, False
    while not ended:
        obs, reward, terminated, truncated, _ = env.step(module(torch.as_tensor(obs)[None])[0].numpy())
        total, ended = total + float(reward), terminated or truncated
    return total


def load(folder: Path) -> jaxrl.Policy:
    policy = export.load(next(folder.rglob("*.zip")), normalizer=next(folder.rglob("vecnormalize.pkl"), None))
    assert isinstance(policy, jaxrl.Policy)
    return policy


def score(folder: Path) -> str:
    """A row of the table."""
    name, policy = folder.name.partition("-")[2], load(folder)
    with tempfile.TemporaryDirectory() as temporary:
        module = torch.jit.load(export.save(policy, Path(temporary, "policy.pt")).path)
    with gymnasium.make(NEWER.get(name, name)) as env, torch.no_grad():
        returns = [episode_return(module, env, seed) for seed in range(MUJOCO_EPISODES if name in NEWER else EPISODES)]
    return f"| `{folder.name}` | {np.mean(returns):,.1f} ± {np.std(returns):,.1f} | {len(returns)} |"


def train_on(folder: Path) -> str:
    """A row with the first evaluation, which comes before any learning, and the worst and the last of both runs."""
    (algorithm, _, name), policy = folder.name.partition("-"), load(folder)
    with zipfile.ZipFile(next(folder.rglob("*.zip"))) as file:
        gamma = json.loads(file.read("data"))["gamma"]
    cells = []
    for start in (policy, policy.replace(q_function=None)):
        agent = BUILDERS[algorithm](NEWER.get(name, name), init_from=start, gamma=gamma)
        run = jaxrl.train(agent, FURTHER_STEPS, eval_every=EVAL_EVERY, eval_episodes=EPISODES, progress=False)
        returns = run.metrics["eval_return"][np.isfinite(run.metrics["eval_return"])]
        cells.append(f"{returns.min():,.0f}, {returns[-1]:,.0f}")
    return f"| `{folder.name}` | {returns[0]:,.0f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train-on", action="store_true")
    options = parser.parse_args()
    agents = sorted(path for path in options.folder.iterdir() if path.is_dir())
    torch.set_num_threads(1)
    if options.train_on:
        print("| Agent | At first | With its critics: worst, last | With new critics: worst, last |\n|---|---|---|---|")
        for folder in (path for path in agents if path.name.partition("-")[0] in BUILDERS):
            print(train_on(folder), flush=True)
        return
    print("| Agent | Return of the exported file | Episodes |\n|---|---|---|")
    for folder in agents:
        print(score(folder), flush=True)


if __name__ == "__main__":
    main()
