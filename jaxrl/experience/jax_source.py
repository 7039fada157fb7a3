"""Experience from a JAX env: compiled loops over many copies of it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import PyTree, keys, loops, trees
from jaxrl.backend import packing, sharding
from jaxrl.backend.memory import size_in_bytes
from jaxrl.envs import Env, EnvSpec
from jaxrl.envs.jax import batched
from jaxrl.envs.jax.batched import Episode
from jaxrl.experience import jax_evaluation
from jaxrl.experience.rollout import Rollout
from jaxrl.experience.source import Actor, Collector, Scores, Source, Trial
from jaxrl.policies import AnyPolicy

_MOST_BYTES_DRAWN_AHEAD = 32 * 2**20
_Carry = tuple[Episode, Array | None]


class JaxSource(Source[Env]):
    is_traceable = True

    @property
    def time_limit(self) -> int | None:
        return self.env.max_episode_steps

    def first_episodes(self, reset_keys: Array) -> Episode:
        return batched.start_many(self.env, self.spec, reset_keys)

    def collect(self, actor: Actor, collector: Collector, shape: tuple[int, int]) -> tuple[Collector, Rollout]:
        return _collect(self.env, self.spec, actor, collector, shape)

    def evaluate(self, policy: AnyPolicy, trial: Trial) -> Scores:
        return jax_evaluation.evaluate(self.env, self.spec, policy, trial)


@functools.partial(jax.jit, static_argnames=("spec", "shape"))
def _collect(
    env: Env, spec: EnvSpec, actor: Actor, collector: Collector, shape: tuple[int, int]
) -> tuple[Collector, Rollout]:
    """Random numbers are drawn before the loop, where one large draw costs far less than T small ones."""
    next_key, fresh_keys = keys.advance(collector.key, 1 + 2 * shape[0] * shape[1])
    noise_key, (step_keys, reset_keys) = fresh_keys[0], fresh_keys[1:].reshape(2, *shape)
    start_many = functools.partial(batched.start_many, env, spec)
    ahead = shape[0] * size_in_bytes(collector.episodes) <= _MOST_BYTES_DRAWN_AHEAD

    def step(carry: _Carry, drawn: PyTree) -> tuple[_Carry, packing.Packed]:
        (now, memory), (noise, step_keys, reset) = carry, drawn
        action, sample, next_memory = actor.explore(now.obs, now.mask, memory, noise)
        then, outcome = batched.advance_many(env, spec, step_keys, now, action, reset if ahead else start_many(reset))
        row = Rollout(now.obs, action, **outcome._asdict(), sample=sample, mask=now.mask, memory=memory)
        return (then, trees.zero_rows(row.ended, next_memory)), packing.pack(row)

    resets = jax.vmap(start_many)(sharding.split(reset_keys, 1)) if ahead else reset_keys
    drawn = actor.draw_noise(noise_key, shape), step_keys, resets
    (episodes, memory), rows = loops.network_scan(
        step, sharding.split((collector.episodes, collector.memory)), sharding.split(drawn, 1)
    )
    collector, rows = sharding.replicate((Collector(next_key, episodes, memory), rows))
    return collector, rows.unpack().replace(valid=jnp.ones(shape, bool))
