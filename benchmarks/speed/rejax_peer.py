"""One measurement of Rejax, in the peers' environment."""

import importlib.metadata
import os
import time
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from rejax import PPO, networks

from benchmarks.speed import kernels, workloads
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


def build(work: Work, **settings: Any) -> Any:
    if work.devices is not None:
        jax.config.update("jax_num_cpu_devices", work.devices or os.cpu_count())
    jax.config.update("jax_default_matmul_precision", "highest")
    sizes = {name: getattr(work, name) for name in ("num_envs", "num_minibatches", "num_epochs")}
    length = {"num_steps": work.rollout_length, "total_timesteps": work.steps, "eval_freq": work.steps}
    agent = PPO.create(
        env=work.env, **sizes, **length, **settings, skip_initial_evaluation=True, agent_kwargs={"activation": "tanh"}
    )
    if work.has_images:
        return agent.replace(actor=BoardActor(agent.actor.action_dim, (), nn.relu), critic=BoardCritic())
    return agent


def without_evaluation(work: Work) -> Any:
    return build(work).replace(eval_callback=lambda *_: ())


def throughput(work: Work) -> dict[str, Any]:
    train, keys = without_evaluation(work).train, jax.random.split(jax.random.PRNGKey(0), work.seeds)
    if work.seeds == 1:
        train, keys = jax.jit(train), keys[0]
    elif work.devices is None:
        train = jax.jit(jax.vmap(train))
    else:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("seeds",))
        by_seed = {"in_specs": jax.P("seeds"), "out_specs": jax.P("seeds"), "check_vma": False}
        train = jax.jit(jax.shard_map(jax.vmap(train), mesh=mesh, **by_seed))
    result = workloads.measure(work, lambda: jax.block_until_ready(train(keys)))
    return result | {"version": importlib.metadata.version("rejax")}


def count_kernels(work: Work) -> dict[str, Any]:
    compiled = jax.jit(without_evaluation(work).train).lower(jax.random.PRNGKey(0)).compile()
    return kernels.count(compiled.as_text(), work.rollout_length)


def solve(work: Work) -> dict[str, Any]:
    """Its own evaluation plays 128 sampled episodes. `work.seeds` is the seed."""
    rounds = work._replace(updates=workloads.SOLVE_UPDATES)
    agent, began = build(rounds, learning_rate=workloads.SOLVE_RATE, max_grad_norm=0.5), time.perf_counter()
    # As arrays of fixed dtypes, or the second round would compile again.
    state = jax.tree.map(np.asarray, jax.jit(agent.init_state)(jax.random.PRNGKey(work.seeds)))
    train = jax.jit(lambda state: agent.train(train_state=state))
    for index in range(workloads.MOST_SOLVE_ROUNDS):
        state, (_, returns) = train(state)
        if returns.mean() >= workloads.SOLVED:
            return {"seconds": time.perf_counter() - began, "steps": (index + 1) * rounds.steps}
    return {"seconds": None}


if __name__ == "__main__":
    workloads.serve({"throughput": throughput, "kernels": count_kernels, "solve": solve})
