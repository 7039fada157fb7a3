"""The learning benchmark's statistics, table and curves."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.learning_tasks import TASKS

Results = dict[str, list[dict[str, Any]]]
"""For each env, each seed's result."""

_COLORS = {"CleanRL": "tab:orange", "SB3 zoo": "tab:green", "gymnax": "tab:purple"}


def interquartile_mean(scores: Any) -> tuple[Any, Any, Any]:
    """For `scores` [seeds, ...]: the mean of the middle half, and its 95% percentile bootstrap interval over seeds.

    A quarter of the seeds, rounded down, is dropped at each end (Agarwal et al. 2021, arXiv 2108.13264).
    """
    scores, cut = np.asarray(scores, float), len(scores) // 4

    def middle(values: np.ndarray) -> Any:
        # A curve is NaN until an episode ends. SciPy's trim_mean takes minutes on such data.
        kept = np.sort(values, axis=0)[cut : len(values) - cut].mean(0)
        return np.where(np.isnan(values).any(0), np.nan, kept)[()]

    resampled = scores[np.random.default_rng(0).integers(len(scores), size=(len(scores), 10_000))]
    low, high = np.percentile(middle(resampled), [2.5, 97.5], axis=0)
    return middle(scores), low, high


def table(results: Results) -> str:
    rows = [["Task", "Steps", "Exported file (95% interval)", "Each seed", "End of training", "Published"], ["---"] * 6]
    notes = []
    for env_id, seeds in results.items():
        scores = [np.mean(seed["returns"]) for seed in seeds]
        mean, low, high = map(_number, interquartile_mean(scores))
        curves = np.array([seed["curve"]["episode_return"] for seed in seeds])
        last = interquartile_mean(curves[:, -max(curves.shape[1] // 20, 1) :].mean(1))[0]
        published = ", ".join(f"{name} {value:g}".replace("-", "−") for name, value in TASKS[env_id].published.items())
        steps = EngFormatter(sep="")(seeds[0]["asked"]["steps"])
        each = ", ".join(map(_number, scores))
        rows.append([env_id, steps, f"**{mean}** ({low} to {high})", each, _number(last), published])
        if "jax_returns" in seeds[0]:
            gap = max(np.abs(np.subtract(seed["returns"], seed["jax_returns"])).max() for seed in seeds)
            notes.append(
                f"\n{env_id}: the file's and the JAX policy's return differ by at most {gap:.2g} in any episode.\n"
            )
    return "".join([*(f"| {' | '.join(row)} |\n" for row in rows), *notes])


def figure(results: Results) -> Figure:
    """One panel for each env, with one legend for all."""
    columns = min(len(results), 3)
    rows = -(-len(results) // columns)
    picture = Figure(figsize=(max(3.6 * columns, 7), 2.5 * rows + 0.6), layout="constrained")
    legend = {}
    for index, (env_id, seeds) in enumerate(results.items()):
        axes = picture.add_subplot(rows, columns, index + 1, title=env_id, xlabel="env steps")
        steps = seeds[0]["curve"]["steps"]
        mean, low, high = interquartile_mean([seed["curve"]["episode_return"] for seed in seeds])
        axes.plot(steps, mean, color="tab:blue", label="while training, with 95% interval")
        axes.fill_between(steps, low, high, color="tab:blue", alpha=0.2, linewidth=0)
        scores = [np.mean(seed["returns"]) for seed in seeds]
        axes.plot([steps[-1]] * len(seeds), scores, "k.", zorder=3, label="each seed's exported file")
        for name, value in TASKS[env_id].published.items():
            axes.axhline(value, color=_COLORS[name], linestyle="--", linewidth=1, label=name)
        axes.set(xlim=(0, None), ylabel="" if index % columns else "episode return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    picture.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return picture


def _number(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 1000 else 1}f}".replace("-", "−")
