"""Scoring a policy over whole episodes."""

from typing import Literal, overload

import numpy as np

from jaxrl._base import PathLike, UsageError, checks, x64
from jaxrl.core import notices
from jaxrl.envs import AnyEnv, registry, stored_ids
from jaxrl.envs import video as videos
from jaxrl.experience import Scores, Trial
from jaxrl.experience.host_evaluation import play
from jaxrl.experience.sources import source_for
from jaxrl.policies import AnyPolicy


@overload
def evaluate(
    policy: AnyPolicy,
    env: object,
    episodes: int = ...,
    seed: int = ...,
    *,
    sample: bool = ...,
    max_steps: int = ...,
    video: PathLike | None = ...,
    by_agent: Literal[False] = ...,
) -> np.ndarray: ...
@overload
def evaluate(
    policy: AnyPolicy,
    env: object,
    episodes: int = ...,
    seed: int = ...,
    *,
    sample: bool = ...,
    max_steps: int = ...,
    video: PathLike | None = ...,
    by_agent: Literal[True],
) -> dict[str, np.ndarray]: ...
@x64.off
def evaluate(
    policy: AnyPolicy,
    env: object,
    episodes: int = 20,
    seed: int = 0,
    *,
    sample: bool = False,
    max_steps: int = 100_000,
    video: PathLike | None = None,
    by_agent: bool = False,
) -> np.ndarray | dict[str, np.ndarray]:
    """Play `episodes` episodes with `policy` in `env`, and return their undiscounted returns [episodes].

    For example, `jaxrl.evaluate(run.policy, "CartPole-v1").mean()`. The rewards are the env's own, without scaling.
    With several agents, each return is the sum over the team.

    Args:
        env: anything that `jaxrl.envs.make` takes. A host env is opened once and plays the episodes in turn, and
            episode k is reset with `seed + k`. A vector env plays them side by side.
        sample: sample actions from the policy instead of taking the deterministic ones.
        max_steps: raise an error if an episode has not ended after this many steps.
        video: also record one episode, with `seed` and of at most 2,000 steps, to this .mp4 or .gif file. A built-in
            env is rendered by its original in Gymnasium or mpe2.
        by_agent: return a dict of each agent's returns [episodes] instead of their sums.
    """
    episodes, seed = checks.count("episodes", episodes), checks.count("seed", seed, minimum=0)
    sample, max_steps = checks.flag("sample", sample), checks.count("max_steps", max_steps)
    by_agent, env = checks.flag("by_agent", by_agent), registry.make(env)
    returns, ended = score(policy, env, Trial(episodes, seed, sample, max_steps, must_end=True), video)
    spec = registry.describe(env)
    if not ended.all():
        raise UsageError(f"An episode of {spec.name} did not end in {max_steps:,} steps; give the env a time limit.")
    return dict(zip(spec.team.names, returns.T, strict=True)) if by_agent else returns.sum(1)


def score(policy: AnyPolicy, env: AnyEnv, trial: Trial, video: PathLike | None = None) -> Scores:
    """`evaluate` for arguments that are checked already. The caller deals with episodes that were cut off."""
    stored_ids.check_is_registered(env, "import it, or give the env as {!r}")
    spec = registry.describe(env)
    policy = spec.team.fit(policy, "the policy")
    models = [member.model for member in spec.team.split(policy)]
    source = source_for(env, spec, models[0].network)
    registry.warn_of_wrappers(env, "evaluation")
    for model in models:
        notices.warn_of_unused_mask(spec.name, model)
    if video is not None:
        with videos.recording(source.env, video) as (session, add_frame):
            play(policy, session, 1, trial.seed, trial.sample, videos.MOST_FRAMES, add_frame)
    return source.evaluate(policy, trial)


def cut_notice(name: str, scores: Scores, max_steps: int, setting: str) -> str:
    """The notice that some episodes in the env `name` were cut off. `setting` is the option that raises the limit."""
    return (
        f"{np.sum(~scores.ended)} of {len(scores.ended)} evaluation episodes of {name} had not ended after "
        f"{max_steps:,} steps, and count with their return until then; {setting} sets this limit."
    )
