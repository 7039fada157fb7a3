"""Whether GAIL and cloning learn Pendulum from 25 episodes of an expert, and fail from 25 random ones.

    python -m benchmarks.imitation [gail] [cloning]

No run sees the env's reward. Each exported file plays 100 episodes in Gymnasium. The exit status is 1 if a median
misses its target.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import export
import jaxrl
from benchmarks.learning_scores import score
from jaxrl import ppo, presets
from jaxrl.addons import GAIL, BehaviorCloning, Demonstrations
from jaxrl.schedules import Linear

ENV, STEPS, EPISODES, SEEDS = "Pendulum-v1", 500_000, 25, range(3)
EXPERT_SEED = 3
LEARNED, FAILED = -250, -800
SETTINGS = {
    **{"num_envs": 32, "rollout_length": 64, "num_minibatches": 16, "learning_rate": Linear(1e-3)},
    **{"entropy_coefficient": 0.0, "normalize_observations": True, "network": jaxrl.Network(action_range=1.0)},
}
ADDONS = {
    "gail": lambda demonstrations: GAIL(demonstrations, strength=0.1, gamma=0.95, learning_rate=5e-5),
    "cloning": BehaviorCloning,
}


def random_episodes() -> Demonstrations:
    """Uniform torques in Gymnasium's own env."""
    rows = []
    with gymnasium.make(ENV) as env:
        env.action_space.seed(0)
        for seed in range(EPISODES):
            (obs, _), ended = env.reset(seed=seed), False
            while not ended:
                after, _, terminated, truncated, _ = env.step(action := env.action_space.sample())
                rows.append((obs, action, ended := terminated or truncated))
                obs = after
    return Demonstrations(*map(np.array, zip(*rows, strict=True)))


def exported_return(policy: jaxrl.Policy) -> float:
    with tempfile.TemporaryDirectory() as folder:
        export.save(policy, file := Path(folder, "policy.pt"))
        return float(np.mean(score(file, policy, ENV, 100)["returns"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ADDONS))
    names = parser.parse_args().names or list(ADDONS)
    if unknown := set(names) - set(ADDONS):
        parser.error(f"unknown add-on {min(unknown)!r}; choose from {', '.join(ADDONS)}")
    expert = jaxrl.train(*presets.load("ppo", ENV), EXPERT_SEED, progress=False).policy
    print(f"The expert: {exported_return(expert):.1f}", flush=True)
    sources = {"the expert's": Demonstrations.from_policy(expert, ENV, EPISODES), "random": random_episodes()}
    missed = False
    for name in names:
        for source, demonstrations in sources.items():
            agent = ppo.standard(ENV, reward_strength=0, addons={name: ADDONS[name](demonstrations)}, **SETTINGS)
            returns = [exported_return(jaxrl.train(agent, STEPS, seed, progress=False).policy) for seed in SEEDS]
            median, each = np.median(returns), ", ".join(f"{value:.1f}" for value in returns)
            is_met = median < FAILED if source == "random" else median >= LEARNED
            print(f"{name} from {source} episodes: {median:.1f} ({each}){'' if is_met else '  [MISSED]'}", flush=True)
            missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
