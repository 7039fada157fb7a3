"""Evaluation during training. If an evaluation fails, its score is lost but training continues."""

import warnings

import jax
import numpy as np

from jaxrl._base import PyTree, trees
from jaxrl.core import Agent
from jaxrl.envs import registry
from jaxrl.experience import Source, Trial
from jaxrl.experience.sources import source_for
from jaxrl.policies import AnyPolicy
from jaxrl.training import evaluation
from jaxrl.training.best import Best
from jaxrl.training.grid import stack
from jaxrl.training.progress import Notices
from jaxrl.training.watching import Watching

EPISODES = 10
SEED = 10**6  # Every evaluation plays the same episodes, and they are not those of `evaluate`'s default.
MAX_STEPS = 10_000


class Evaluator:
    """Scores the runs of `agents`, which train in `sources`."""

    def __init__(self, agents: list[Agent], sources: list[Source], watching: Watching, notices: Notices) -> None:
        self._agents, self._sources, self._watching, self._notices = agents, sources, watching, notices
        env = watching.eval_env
        # A user's vector env is a single object, so it cannot be opened a second time for evaluation.
        is_own = env is None or (sources[0].fixed_num_envs and getattr(env, "source", None) is sources[0].env.source)
        self._eval_sources = sources
        if not is_own:
            self._eval_sources = [source_for(env, registry.describe(env), agents[0].network)] * len(sources)
        registry.warn_of_wrappers(self._eval_sources[0].env, "evaluation")
        self._agent_names = [f"eval_return/agent/{name}" for name in self._eval_sources[0].spec.agents]

    @property
    def is_traceable(self) -> bool:
        return self._eval_sources[0].is_traceable

    def blank(self, batch: tuple[int, ...]) -> dict[str, np.ndarray]:
        """The metrics [*batch] of a log point without an evaluation."""
        return {name: np.full(batch, np.nan, np.float32) for name in ("eval_return", *self._agent_names)}

    def evaluate(self, state: PyTree, best: Best | None) -> tuple[dict[str, np.ndarray], Best]:
        """Return each run's metrics, and the best policy so far. A failed run or evaluation gives NaN."""
        batch, runs = np.shape(state.fault.found), range(len(self._agents))

        def of_run(tree: PyTree, run: int) -> PyTree:
            return trees.take(tree, run) if batch else tree

        def shaped(leaf: np.ndarray) -> np.ndarray:
            return leaf.reshape(batch + leaf.shape[1:])

        if best is not None and np.isnan(best.score).any():
            earlier = [of_run(best, run) for run in runs]
            again = [
                self._returns(run, own.policy)[0] if np.isnan(own.score) and not failed else own.score
                for run, own, failed in zip(runs, earlier, np.ravel(state.fault.found), strict=True)
            ]
            best = best._replace(score=shaped(np.array(again, np.float32)))
        policies = [self._agents[run].policy(of_run(state, run)) for run in runs]
        returns = np.full((len(runs), 1 + len(self._agent_names)), np.nan, np.float32)
        for run in np.flatnonzero(~state.fault.found).tolist():
            returns[run] = self._returns(run, policies[run])
        now = jax.tree.map(shaped, Best(returns[:, 0], stack(policies)))
        metrics = dict(zip(("eval_return", *self._agent_names), map(shaped, returns.T), strict=True))
        return metrics, now if best is None else best.against(now)

    def _returns(self, run: int, policy: AnyPolicy) -> np.ndarray:
        """The mean return of the team, and in a multi-agent env then that of each agent."""
        source, watching = self._eval_sources[run], self._watching
        max_steps = watching.eval_max_steps or max(MAX_STEPS, int(source.time_limit or 0))
        trial = Trial(watching.eval_episodes or EPISODES, SEED, False, max_steps)
        training, name = self._sources[run], source.spec.name

        def make_room(error: Exception) -> None:
            self._notices.once(
                "room",
                f"{name} could not be opened beside the envs that train ({_line(error)}). Those are closed for each "
                "evaluation, and start new episodes after it.",
            )
            training.close()

        if not (training.is_traceable or training.fixed_num_envs):
            trial = trial._replace(make_room=make_room)
        try:
            scores = source.evaluate(source.spec.team.fit(policy, "the policy"), trial)
        except Exception as error:
            warnings.warn(f"An evaluation in {name} has failed, and training goes on: {_line(error)}", stacklevel=2)
            return np.full(1 + len(self._agent_names), np.nan)
        if not scores.ended.all():
            self._notices.once("cut", evaluation.cut_notice(name, scores, max_steps, "eval_max_steps"))
        return np.append(scores.returns.sum(1).mean(), scores.returns.mean(0)[: len(self._agent_names)])


def _line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
