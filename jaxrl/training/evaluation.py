"""Scoring a policy over whole episodes."""

import numpy as np

from jaxrl._base import PathLike, UsageError, checks
from jaxrl.envs import registry
from jaxrl.envs import video as videos
from jaxrl.experience import source_of
from jaxrl.experience.host_source import play
from jaxrl.policies import AnyPolicy

_MOST_STEPS = 2**31 - 1  # Compiled code counts them in int32.


def evaluate(
    policy: AnyPolicy,
    env: object,
    episodes: int = 20,
    seed: int = 0,
    *,
    sample: bool = False,
    max_steps: int = 100_000,
    video: PathLike | None = None,
) -> np.ndarray:
    """The raw, undiscounted returns [episodes] of `policy` in `env`; with several agents, the team's sums.

    Args:
        env: anything that `jaxrl.envs.make` takes. Episode k of a host env is reset with `seed + k`.
        sample: draw actions instead of taking the deterministic ones.
        max_steps: an episode that has not ended by then is an error.
        video: an .mp4 or .gif file for one episode with `seed`, cut at 2,000 steps. A built-in env is drawn by its
            original in Gymnasium or mpe2.
    """
    episodes, seed = checks.count("episodes", episodes), checks.count("seed", seed, minimum=0)
    sample, max_steps = checks.flag("sample", sample), min(checks.count("max_steps", max_steps), _MOST_STEPS)
    env = registry.make(env)
    spec = registry.describe(env)
    policy = spec.team.fit(policy, "the policy")
    if video is not None:
        with videos.recording(env, video) as (session, add_frame):
            play(policy, session, 1, seed, sample, videos.MOST_FRAMES, add_frame)
    returns, ended = source_of(env, spec).evaluate(policy, episodes, seed, sample, max_steps)
    if not np.all(ended):
        raise UsageError(f"An episode of {spec.name} did not end in {max_steps:,} steps; give the env a time limit.")
    return np.asarray(returns)
