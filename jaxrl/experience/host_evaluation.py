"""Whole episodes of a policy in envs that run in Python."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxrl._base import PyTree, keys
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.host.sessions import Session
from jaxrl.experience import presence
from jaxrl.experience.source import Scores, Trial
from jaxrl.policies import AnyPolicy

_MOST_ENVS = 10


def evaluate(env: HostEnv, policy: AnyPolicy, trial: Trial) -> Scores:
    """Play the episodes in rounds of one per env. Taking the first episodes to end would favour short ones."""
    rounds: list[Scores] = []
    with _session(env, trial) as (session, count):
        for first in range(0, trial.episodes, count):
            played = play(policy, session, count, trial.seed + first, trial.sample, trial.max_steps)
            rounds.append(Scores(*(column[: trial.episodes - first] for column in played)))
            if trial.must_end and not rounds[-1].ended.all():
                break
    return Scores(*map(np.concatenate, zip(*rounds, strict=True)))


@contextlib.contextmanager
def _session(env: HostEnv, trial: Trial) -> Iterator[tuple[Session, int]]:
    """Yield a session to play in, and its number of envs.

    A simulator may allow only one instance, so several are opened only if training has used several.
    """
    if env.is_prebuilt or env.num_running == 1:
        running = env.running(env.num_running or env.source.num_envs)
        running.continues = None  # The next rollout starts new episodes, and drops the totals of those under way.
        yield running.session, running.num_envs
        return
    count = min(trial.episodes, _MOST_ENVS, _MOST_ENVS if env.num_running else trial.num_envs)
    try:
        session = env.open(count)
    except Exception as error:
        if trial.make_room is None:
            raise
        trial.make_room(error)
        session, count = env.open(1), 1
    with contextlib.closing(session):
        yield session, count


def play(
    policy: AnyPolicy,
    session: Session,
    count: int,
    seed: int,
    sample: bool,
    max_steps: int,
    before_step: Callable[[], None] = lambda: None,
) -> Scores:
    """One episode in each of the session's `count` envs."""
    view, key = session.reset(seed), keys.from_seed(seed)
    memory: PyTree = policy.initial_memory(count)
    returns, ended = np.zeros((count, 1)), np.zeros(count, bool)
    for time in range(max_steps):
        before_step()
        action, after = policy.act(view.obs, jax.random.fold_in(key, time) if sample else None, view.mask, memory)
        view, outcome, valid = session.step(action)
        memory = jax.tree.map(functools.partial(np.where, valid[:, None]), after, memory)
        memory = presence.forget(memory, outcome, getattr(policy, "agents", ()))
        returns = returns + np.where((ended | ~valid)[:, None], 0.0, outcome.reward.reshape(count, -1))
        ended |= outcome.terminated | outcome.truncated
        if ended.all():
            break
    return Scores(returns, ended)
