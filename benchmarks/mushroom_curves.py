"""Learning curves of `ppo.mushroom` and of the real MushroomRL on Pendulum, with the same settings.

`python -m benchmarks.mushroom_curves` draws them in `--out`. The exit status is 1 unless the two 95% intervals of the
mean overlap at every update. The original's curves take most of the time, and are kept in `--cache`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import jaxrl
from benchmarks import originals
from jaxrl import ppo

FITS, STEPS_PER_FIT = 30, 2000
AGENT = ppo.mushroom(
    "Pendulum-v1",
    num_envs=1,
    rollout_length=STEPS_PER_FIT,
    num_epochs=10,
    batch_size=128,
    critic_batch_size=128,
    learning_rate=2e-3,
    critic_learning_rate=2e-3,
    gamma=0.9,
    network=jaxrl.Network(initializer="torch"),
)


def original_curve(seed: int, cache: Path) -> np.ndarray:
    """The mean return of the episodes that each fit learned from, [FITS]."""
    from mushroom_rl.utils.dataset import compute_J

    path = cache / f"seed-{seed}.npy"
    if not path.exists():
        core, returns = originals.mushroom_core(AGENT, seed), []
        core.callbacks_fit = [lambda dataset: returns.append(np.mean(compute_J(dataset)))]
        core.learn(n_steps=FITS * STEPS_PER_FIT, n_steps_per_fit=STEPS_PER_FIT, quiet=True)
        cache.mkdir(parents=True, exist_ok=True)
        np.save(path, returns)
    return np.load(path)


def interval(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds of `curves` [seeds, FITS], and the half-width of its 95% Student interval."""
    return curves.mean(0), stats.t.ppf(0.975, len(curves) - 1) * stats.sem(curves)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", type=Path, default=Path("benchmarks/results/mushroom-curves"))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/mushroom-pendulum.png"))
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    theirs = np.stack([original_curve(seed, arguments.cache) for seed in seeds])
    ours = jaxrl.sweep(AGENT, FITS * STEPS_PER_FIT, seeds, progress=False, log_every=STEPS_PER_FIT).metrics
    bands = {"ppo.mushroom": interval(ours["episode_return"]), "MushroomRL 1.10.2": interval(theirs)}

    figure, steps = Figure(figsize=(6.4, 3.6), layout="constrained"), STEPS_PER_FIT * np.arange(1, FITS + 1)
    title = f"Pendulum-v1: mean and 95% interval over {len(seeds)} seeds"
    axes = figure.add_subplot(title=title, xlabel="environment steps", ylabel="training return")
    for name, (mean, margin) in bands.items():
        (line,) = axes.plot(steps, mean, label=name)
        axes.fill_between(steps, mean - margin, mean + margin, color=line.get_color(), alpha=0.2, linewidth=0)
        print(f"{name}: {mean[-1]:.0f} ± {margin[-1]:.0f} at {steps[-1]:,} steps")
    axes.legend(loc="upper left", frameon=False)
    axes.grid(alpha=0.3)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out, dpi=120)

    (our_mean, our_margin), (their_mean, their_margin) = bands.values()
    overlaps = abs(our_mean - their_mean) <= our_margin + their_margin
    print(f"The intervals overlap at {overlaps.sum()} of {FITS} updates.")
    return int(not overlaps.all())


if __name__ == "__main__":
    sys.exit(main())
