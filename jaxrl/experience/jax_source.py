"""Experience from a JAX env: compiled loops over many copies of it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import PyTree, keys, loops, trees
from jaxrl.backend import packing, sharding
from jaxrl.envs import Env, EnvSpec
from jaxrl.envs.jax import batched
from jaxrl.envs.jax.batched import Episode
from jaxrl.experience import jax_evaluation, presence, resets
from jaxrl.experience.next_values import Critic
from jaxrl.experience.rollout import Rollout
from jaxrl.experience.source import Actor, Collector, Scores, Source, Trial
from jaxrl.policies import AnyPolicy

_Carry = tuple[Episode, Array | None, PyTree]


class JaxSource(Source[Env]):
    is_traceable = True

    @property
    def time_limit(self) -> int | None:
        return self.env.max_episode_steps

    def first_episodes(self, reset_keys: Array) -> Episode:
        return batched.start_many(self.env, self.spec, reset_keys)

    def collect(
        self, actor: Actor, collector: Collector, shape: tuple[int, int], critic: Critic | None = None
    ) -> tuple[Collector, Rollout]:
        return _collect(self.env, self.spec, actor, collector, shape, critic)

    def evaluate(self, policy: AnyPolicy, trial: Trial) -> Scores:
        return jax_evaluation.evaluate(self.env, self.spec, policy, trial)


@functools.partial(jax.jit, static_argnames=("spec", "shape"))
def _collect(
    env: Env, spec: EnvSpec, actor: Actor, collector: Collector, shape: tuple[int, int], critic: Critic | None
) -> tuple[Collector, Rollout]:
    """The compiled rollout. It draws its random numbers before the loop, since one large draw is far cheaper."""
    next_key, fresh_keys = keys.advance(collector.key, 1 + 2 * shape[0] * shape[1])
    noise_key, (step_keys, reset_keys) = fresh_keys[0], fresh_keys[1:].reshape(2, *shape)
    new = resets.plan(env, spec, reset_keys, collector.episodes)

    def step(carry: _Carry, inputs: PyTree) -> tuple[_Carry, packing.Packed]:
        (now, memory, carried), ((noise, step_keys, reset), is_last) = carry, inputs
        action, sample, next_memory = actor.explore(now.obs, now.mask, memory, noise)
        then, outcome = batched.step_many(env, spec, step_keys, now, action)
        if outcome.present is not None and not presence.is_allowed(actor):
            raise presence.refusal(f"{spec.name} has agents_present")
        next_memory = presence.forget(next_memory, outcome, spec.agents)
        row = Rollout(now.obs, action, **outcome._asdict(), sample=sample, mask=now.mask, memory=memory)
        if critic is not None:
            row = row.replace(next_obs=critic(outcome, next_memory, is_last))
        carried, then = new.restart(carried, reset, row.ended, then)
        return (then, trees.zero_rows(row.ended, next_memory), carried), packing.pack(row)

    drawn = sharding.split((actor.draw_noise(noise_key, shape), step_keys, new.drawn), 1)
    is_last = None if critic is None else jnp.arange(shape[0]) == shape[0] - 1
    first = *sharding.split((collector.episodes, collector.memory)), new.carried
    (episodes, memory, _), rows = loops.network_scan(step, first, (drawn, is_last))
    collector, rows = sharding.replicate((Collector(next_key, episodes, memory), rows))
    return collector, rows.unpack().replace(valid=jnp.ones(shape, bool))
