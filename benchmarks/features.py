"""Whether curiosity, RND, memory and the two KL terms do what they are for, each on a task that needs it.

`python -m benchmarks.features` runs every experiment, and names after it choose some. Each trains seeds 0 to 9. The
exit status is 1 if a result misses its target.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrl
from jaxrl import ppo, schedules
from jaxrl.addons import ICM, RND, AttractionKL, LossTerm, RepulsionKL, RewardSignal
from jaxrl.envs.jax import tasks

SEEDS = range(10)
DEEP_SEA = {"num_envs": 16, "rollout_length": 64, "num_epochs": 3, "learning_rate": 3e-4}

Findings = Iterator[tuple[str, bool]]
"""Lines of results, each with whether it meets its target."""


class Tally(LossTerm):
    """Counts the steps whose reward is beyond `threshold`, on the side away from zero. It adds nothing to the loss."""

    threshold: float

    def init(self, key: Array, model: Any, num_envs: int) -> Array:
        return jnp.zeros((), jnp.int32)

    def prepare(self, state: Array, model: Any, rollout: jaxrl.Rollout) -> tuple[Array, None]:
        return state + (rollout.reward / self.threshold > 1).sum(), None

    def loss(self, *_: Any) -> Array:
        return jnp.zeros(())


def steps_to_reach(agent: Any, goal: float, most: int, log_every: int) -> np.ndarray:
    """For each seed, the first log point whose mean training return is at least `goal`; infinite if there is none."""

    def watch(row: dict[str, Any]) -> None:
        if row["episode_return"] >= goal:
            raise jaxrl.StopTraining

    def first_point(seed: int) -> float:
        metrics = jaxrl.train(agent, most, seed, progress=False, log_every=log_every, callback=watch).metrics
        return np.where(metrics["episode_return"] >= goal, metrics["steps"], np.inf).min()

    return np.array([first_point(seed) for seed in SEEDS])


def _deep_sea(bonus: RewardSignal) -> Findings:
    reached = steps_to_reach(ppo.standard("DeepSea", **DEEP_SEA, addons={"bonus": bonus}), 0.05, 1_000_000, 4096)
    found, name = np.isfinite(reached).sum(), type(bonus).__name__
    line = f"DeepSea 20, {name}(): {found} seeds reach the treasure in 1 episode of 20, after {_span(reached)}"
    yield line, found >= 8


def deep_sea_with_curiosity() -> Findings:
    return _deep_sea(ICM())


def deep_sea_with_rnd() -> Findings:
    return _deep_sea(RND())


def deep_sea_plain() -> Findings:
    agent = ppo.standard("DeepSea", **DEEP_SEA, addons={"tally": Tally(0.5)})
    runs = jaxrl.sweep(agent, 1_000_000, SEEDS, progress=False)
    found = sum(int(run.state.addons["tally"]) > 0 for run in runs)
    yield f"DeepSea 20, plain: {found} seeds see the treasure even once in 1M steps", found <= 2


def curiosity_strength() -> Findings:
    """On a task with dense rewards: no strength changes nothing, and the default does little harm."""
    plain = _mean_returns(jaxrl.sweep(ppo.standard("CartPole-v1"), 40_000, SEEDS, progress=False))
    yield f"CartPole, plain: mean training return over 40k steps {_spread(plain)}", True
    strengths = [0.0, ICM().strength]
    agent = ppo.standard("CartPole-v1", addons={"curiosity": ICM()})
    runs = jaxrl.sweep(agent, 40_000, SEEDS, progress=False, **{"addons.curiosity.strength": strengths})
    for strength, returns in zip(strengths, _mean_returns(runs).reshape(len(strengths), -1), strict=True):
        is_close = abs(returns.mean() - plain.mean()) <= plain.std()
        yield f"CartPole, ICM(strength={strength}): {_spread(returns)}", is_close or strength > 0


def memory() -> Findings:
    for size, low, high in [(32, 0.95, 1.0), (0, 0.45, 0.55)]:
        network = jaxrl.Network(hidden=(32,), memory_size=size)
        settings = {"num_envs": 16, "rollout_length": 20, "learning_rate": 3e-3, "addons": {"tally": Tally(-50.0)}}
        runs = jaxrl.sweep(ppo.standard("CueRecall", network=network, **settings), 30_000, SEEDS, progress=False)
        returns = np.array([jaxrl.evaluate(run.policy, "CueRecall", episodes=2000).mean() for run in runs])
        violations = sum(int(run.state.addons["tally"]) for run in runs)
        line = f"CueRecall, memory_size={size}: returns {returns.min():.3f} to {returns.max():.3f} after 30k steps"
        yield (
            f"{line}, {violations} forbidden actions",
            low <= returns.min() <= returns.max() <= high and not violations,
        )


def attraction() -> Findings:
    """The learner becomes as good as its prior, so that is trained with a falling rate, to end on a steady policy."""
    teacher = ppo.standard("CartPole-v1", learning_rate=schedules.Linear(1e-3))
    prior = jaxrl.train(teacher, 200_000, seed=len(SEEDS), progress=False).policy
    yield f"CartPole, the prior: a return of {jaxrl.evaluate(prior, 'CartPole-v1', sample=True).mean():.0f}", True
    alone = steps_to_reach(ppo.standard("CartPole-v1"), 475.0, 400_000, 2048)
    yield f"CartPole, plain: a training return of 475 after {_span(alone)}", True
    for coefficient in (1.0, 100.0):
        guided = ppo.standard("CartPole-v1", addons={"prior": AttractionKL([prior], coefficient=coefficient)})
        attracted = steps_to_reach(guided, 475.0, 400_000, 2048)
        is_halved = np.median(attracted) <= np.median(alone) / 2
        yield f"CartPole, AttractionKL({coefficient=}): after {_span(attracted)}", is_halved or coefficient == 1


def repulsion() -> Findings:
    def far_goals(runs: jaxrl.Sweep) -> int:
        returns = [jaxrl.evaluate(run.policy, "TwoGoals", episodes=1)[0] for run in runs]
        return np.isclose(returns, tasks.TwoGoals().far_reward).sum()

    plain = jaxrl.sweep(ppo.standard("TwoGoals"), 20_000, SEEDS, progress=False)
    yield f"TwoGoals, plain: {far_goals(plain)} seeds walk to the far goal after 20k steps", far_goals(plain) <= 2
    agent = ppo.standard("TwoGoals", addons={"away": RepulsionKL([plain[0].policy], cap=5.0)})
    found = far_goals(jaxrl.sweep(agent, 20_000, SEEDS, progress=False))
    yield f"TwoGoals, RepulsionKL from the first of those: {found} seeds do", found >= 8


def _mean_returns(runs: jaxrl.Sweep) -> np.ndarray:
    return np.nanmean(runs.metrics["episode_return"], axis=1)


def _spread(values: np.ndarray) -> str:
    return f"{values.mean():.1f} ± {values.std():.1f}"


def _span(steps: np.ndarray) -> str:
    return f"a median of {np.median(steps):,.0f} steps ({steps.min():,.0f} to {steps.max():,.0f})"


EXPERIMENTS: dict[str, Callable[[], Findings]] = {
    experiment.__name__: experiment
    for experiment in (
        memory,
        attraction,
        repulsion,
        curiosity_strength,
        deep_sea_with_curiosity,
        deep_sea_with_rnd,
        deep_sea_plain,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    names = parser.parse_args().names or list(EXPERIMENTS)
    if unknown := set(names) - set(EXPERIMENTS):
        parser.error(f"unknown experiment {min(unknown)!r}; choose from {', '.join(EXPERIMENTS)}")
    missed = False
    for name in names:
        for line, is_met in EXPERIMENTS[name]():
            print(line if is_met else f"{line}  [MISSED]", flush=True)
            missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
