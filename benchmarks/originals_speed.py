"""The recipes' speed beside the real MushroomRL and ML-Agents, and a convolutional step inside and outside its loop.

`python -m benchmarks.originals_speed` runs every comparison, and names after it choose some. The sides take turns, and
each figure is the median over the rounds, after one that compiles. The exit status is 1 if a ratio misses its target.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

import jaxrl
from benchmarks import originals
from jaxrl import ppo
from jaxrl.addons import ICM
from jaxrl.backend import cpu
from jaxrl.networks import operations

KEY = jax.random.key(0)

Race = Callable[..., list[float]]
"""From functions to the seconds that a call of each takes."""
Findings = Iterator[tuple[str, float, float | None]]
"""Lines of results, each with its ratio and the least that this must be, if anything."""


class Noise(jaxrl.Env):
    """Random observations of `shape` and random rewards, for hybrid actions. Episodes last 200 steps on average."""

    shape: tuple[int, ...] = struct.field(pytree_node=False)

    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(-1, 1, (3,)), gymnasium.spaces.Discrete(4)])

    @property
    def observation_space(self) -> gymnasium.Space:
        return gymnasium.spaces.Box(0, 1, self.shape)

    def reset(self, key: Array) -> tuple[Any, Array]:
        return (), jax.random.uniform(key, self.shape)

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, ...]:
        obs_key, outcome_key = jax.random.split(key)
        reward, chance = jax.random.uniform(outcome_key, (2,))
        return *self.reset(obs_key), reward, chance < 0.005, False

    def action_mask(self, state: Any) -> Array:
        return jnp.ones(4, bool)


def mushroom(race: Race) -> Findings:
    """Whole training on CartPole: one env, 512 steps for each fit, 4 epochs of 4 minibatches for actor and critic."""
    sizes = {"num_envs": 1, "rollout_length": 512, "batch_size": 128, "critic_batch_size": 128, "critic_epochs": 4}
    agent = ppo.mushroom("CartPole-v1", network=jaxrl.Network(activation="tanh"), **sizes)
    core, steps = originals.mushroom_core(agent, seed=0), 512 * np.array([400, 4])
    rates = steps / race(
        lambda: jaxrl.train(agent, steps[0], progress=False).state,
        lambda: core.learn(n_steps=int(steps[1]), n_steps_per_fit=512, quiet=True),
    )
    yield f"ppo.mushroom {rates[0]:,.0f} steps/s, MushroomRL {rates[1]:,.0f}", rates[0] / rates[1], 40


def mlagents(race: Race) -> Findings:
    """From 10,240 steps to new weights with ML-Agents' defaults: values, curiosity, advantages and 30 minibatches."""
    agent = ppo.mlagents(Noise((32,)), addons={"curiosity": ICM(feature_size=128, encoder="simple")})
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, KEY))
    distribution, _ = jaxrl.Run(agent, state).policy.distribution(rollout.obs, rollout.mask)
    rollout = rollout.replace(log_prob=distribution.log_prob_columns(rollout.sample))
    trainer = originals.mlagents_trainer(agent)
    trajectories = originals.mlagents_trajectories(rollout, np.asarray(rollout.log_prob), agent.time_horizon)
    ours, estimating, optimizing = race(
        lambda: jaxrl.update(agent, state, rollout),
        lambda: [trainer._process_trajectory(trajectory) for trajectory in trajectories],
        trainer._update_policy,
    )
    theirs = estimating + optimizing
    line = f"ppo.mlagents with ICM {ours:.2f} s an update, ML-Agents {theirs:.2f} s ({optimizing:.2f} in its epochs)"
    yield line, theirs / ours, 3


def convolution(race: Race) -> Findings:
    """Gradient steps on 32 images, in the loop that training compiles and as one compiled step called from Python."""
    for shape, encoder in [((10, 10, 4), "small"), ((64, 64, 3), "simple")]:
        inside, outside, native = (1e3 * seconds / 16 for seconds in race(*_sixteen_steps(shape, encoder)))
        label = f"{encoder} on {'×'.join(map(str, shape))}: {inside:.2f} ms a step inside the loop"
        yield f"{label}, {outside:.2f} outside", outside / inside, 1
        yield f"{label}, {native:.2f} outside with XLA's own convolution", native / inside, None


def _sixteen_steps(shape: tuple[int, ...], encoder: str) -> list[Callable[[], Any]]:
    agent = ppo.standard(Noise(shape), rollout_length=32, network=jaxrl.Network(encoder=encoder))
    state, rollout = jaxrl.collect(agent, jaxrl.init(agent, KEY))
    rollout = rollout.replace(log_prob=np.zeros((*rollout.valid.shape, 1), np.float32))
    batch = jax.jit(lambda *inputs: agent.estimate(*inputs)[1].in_sequences(1))(state, rollout)
    phase = agent.phases(state, batch, agent.rollout_length, KEY)["policy"]
    start, minibatches = (state.params, state.phases["policy"].opt_state), np.reshape(phase.order, (16, -1))

    def compile_step() -> Any:
        def step(carry: Any, batch: Any, indices: Array) -> Any:
            grads, _ = jax.grad(phase.loss, has_aux=True)(carry[0], batch.take(indices), 1.0)
            return agent.param_groups()["policy"].optimizer.step(carry[0], grads, carry[1])[:2]

        return jax.jit(step).lower(start, batch, minibatches[0]).compile()

    def from_python(step: Any) -> Any:
        return functools.reduce(lambda carry, indices: step(carry, batch, indices), minibatches, start)

    with operations.in_use(cpu.OPERATIONS):
        inside = jax.jit(lambda *inputs: agent.optimize(inputs[0], "policy", phase, inputs[1])[0]).lower(state, batch)
        inside, outside = inside.compile(), compile_step()
    with operations.in_use(cpu.OPERATIONS._replace(convolve=operations.convolve)):
        native = compile_step()
    return [lambda: inside(state, batch), lambda: from_python(outside), lambda: from_python(native)]


COMPARISONS = {comparison.__name__: comparison for comparison in (mushroom, mlagents, convolution)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is not quiet")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMPARISONS):
        parser.error(f"unknown comparison {min(unknown)!r}; choose from {', '.join(COMPARISONS)}")
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    def seconds(function: Callable[[], Any]) -> float:
        start = clock()
        jax.block_until_ready(function())
        return clock() - start

    def race(*functions: Callable[[], Any]) -> list[float]:
        rounds = [[seconds(function) for function in functions] for _ in range(1 + arguments.rounds)]
        return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]

    missed = False
    for name in arguments.names or COMPARISONS:
        for line, ratio, least in COMPARISONS[name](race):
            is_met = least is None or ratio >= least
            print(f"{line}: {ratio:.2f}×" + ("" if is_met else f"  [MISSED {least}×]"), flush=True)
            missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
