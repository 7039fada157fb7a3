"""The worker for Rejax."""

import functools
import importlib.metadata
import math
import time
from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.wrappers.purerl import GymnaxWrapper
from rejax import PPO, SAC, networks

from benchmarks.speed import kernels, worker, workloads
from benchmarks.speed.worker import Result, Trainer
from benchmarks.speed.workloads import Work


class Board(nn.Module):
    """What `jaxrl.Network(hidden=(128,), activation="relu")` makes for a MinAtar image."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        values = nn.leaky_relu(nn.Conv(16, (3, 3), padding="VALID")(images)).reshape(len(images), -1)
        return nn.relu(nn.Dense(128)(nn.leaky_relu(nn.Dense(128)(values))))


class BoardActor(networks.DiscretePolicy):
    def setup(self) -> None:
        self.features, self.action_logits = Board(), nn.Dense(self.action_dim)


class BoardCritic(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        return nn.Dense(1)(Board()(images))[:, 0]


class Scored(GymnaxWrapper):
    """Rejax keeps no training returns. This adds [running return, sum of ended returns, episodes] to a state."""

    def __deepcopy__(self, _: dict[int, Any]) -> "Scored":
        return self  # `PPO.create` copies its arguments, which the base class does not survive.

    def reset(self, key: jax.Array, params: Any) -> tuple[jax.Array, Any]:
        obs, state = self._env.reset(key, params)
        return obs, (state, jnp.zeros(3))

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> tuple[Any, ...]:
        inner, (running, total, episodes) = state
        obs, inner, reward, done, info = self._env.step(key, inner, action, params)
        running += reward
        scores = jnp.stack([running * (1 - done), total + running * done, episodes + done])
        return obs, (inner, scores), reward, done, info


def start(work: Work) -> Result:
    """A sweep gets a device for each core. One run cannot be sharded, and so has one device with all the threads."""
    jax.config.update("jax_num_cpu_devices", math.gcd(work.seeds, worker.cores()))
    jax.config.update("jax_default_matmul_precision", "highest")
    return {"version": importlib.metadata.version("rejax"), "jax": jax.__version__, "backend": jax.default_backend()}


def build(work: Work, updates: int, env: Any = None) -> Any:
    """An agent whose `train` makes `updates` updates, and evaluates nothing."""
    steps = updates * work.steps_per_update
    if work.sac_width:
        return SAC.create(
            env=work.env,
            hidden_layer_sizes=(work.sac_width,) * 2,
            num_envs=work.num_envs,
            learning_rate=work.learning_rate,
            fill_buffer=workloads.SAC_WARM_UP,
            total_timesteps=steps,
            eval_freq=steps,
            skip_initial_evaluation=True,
            **workloads.SAC,
        ).replace(eval_callback=lambda *_: ())
    agent = PPO.create(
        env=work.env if env is None else env,
        agent_kwargs={"activation": work.activation, "hidden_layer_sizes": (64, 64)},
        num_steps=work.rollout_length,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        ent_coef=workloads.ENTROPY_COEFFICIENT,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        **{name: getattr(work, name) for name in ("num_envs", "num_minibatches", "num_epochs", "learning_rate")},
    ).replace(eval_callback=lambda *_: ())
    if work.has_images:
        return agent.replace(actor=BoardActor(agent.actor.action_dim, (), nn.relu), critic=BoardCritic())
    return agent


def make_trainer(work: Work) -> Trainer:
    # NumPy's keys need no program of their own, which would count as Rejax's compiling.
    keys = np.uint32([[0, seed] for seed in range(work.seeds)]) if work.seeds > 1 else np.uint32([0, 0])

    @functools.cache
    def compiled(updates: int) -> Any:
        train, count = build(work, updates).train, math.gcd(work.seeds, jax.device_count())
        if work.seeds > 1:
            train = jax.vmap(train)
        if count > 1:
            mesh, by_seed = jax.sharding.Mesh(np.array(jax.devices()[:count]), ("seeds",)), jax.P("seeds")
            train = jax.shard_map(train, mesh=mesh, in_specs=by_seed, out_specs=by_seed, check_vma=False)
        return jax.jit(train)

    return lambda updates: jax.block_until_ready(compiled(updates)(keys))


def solve(work: Work, seed: int, most_seconds: float) -> Result:
    began = time.perf_counter()
    agent, steps = build(work, work.updates, Scored(gymnax.make(work.env)[0])), work.updates * work.steps_per_update
    # As arrays of fixed dtypes, or the second round would compile again.
    state, before = jax.tree.map(np.asarray, jax.jit(agent.init_state)(np.uint32([0, seed]))), np.zeros(3)
    train = jax.jit(lambda state: agent.train(train_state=state)[0])
    for done in range(steps, workloads.MOST_SOLVE_STEPS + 1, steps):
        state = train(jax.device_get(state))
        scores = np.asarray(state.env_state[1]).sum(0)
        (_, total, episodes), before = scores - before, scores
        is_solved, seconds = episodes and total / episodes >= workloads.SOLVED, time.perf_counter() - began
        if is_solved or seconds > most_seconds:
            return {"seconds": seconds, "steps": done if is_solved else None}
    return {"seconds": seconds, "steps": None}


def count_kernels(work: Work) -> Result:
    compiled = jax.jit(build(work, work.updates).train).lower(jax.random.PRNGKey(0)).compile()
    return kernels.count(compiled.as_text(), work.rollout_length)


if __name__ == "__main__":
    worker.serve(start, make_trainer, solve=solve, kernels=count_kernels)
