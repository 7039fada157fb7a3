"""Gymnasium's five classic control tasks in JAX, with the same dynamics, rewards, spaces and time limits."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from jaxrl._base import records
from jaxrl.envs.protocol import Env

Step = tuple[Array, Array, Array | float, Array | bool, bool]


def _symmetric(*high: float) -> Box:
    return Box(-np.array(high, np.float32), np.array(high, np.float32))


def _uniform(key: Array, low: float, high: float, shape: tuple[int, ...] = ()) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, low, high)


def _wrap(angle: Array) -> Array:
    """The same angle in [−π, π)."""
    return (angle + math.pi) % (2 * math.pi) - math.pi


@records.register("cartpole")
class CartPole(Env):
    """Balance a pole on a cart (Barto, Sutton and Anderson 1983). The state is [x, ẋ, θ, θ̇]."""

    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    half_length: float = 0.5
    force: float = 10.0
    max_episode_steps: int = 500

    observation_space = _symmetric(4.8, math.inf, math.radians(24), math.inf)
    action_space = Discrete(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _uniform(key, -0.05, 0.05, (4,))
        return state, state

    def step(self, key: Array, state: Array, action: Array) -> Step:
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        mass, moment = self.cart_mass + self.pole_mass, self.pole_mass * self.half_length
        push = (jnp.where(action == 1, self.force, -self.force) + moment * spin**2 * sin) / mass
        turn = (self.gravity * sin - cos * push) / (self.half_length * (4 / 3 - self.pole_mass * cos**2 / mass))
        state = state + 0.02 * jnp.stack([speed, push - moment * turn * cos / mass, spin, turn])
        return state, state, 1.0, (abs(state[0]) > 2.4) | (abs(state[2]) > math.radians(12)), False


@records.register("acrobot")
class Acrobot(Env):
    """Swing up two links of unit length, mass and inertia (Sutton 1996). The state is [θ₁, θ₂, θ̇₁, θ̇₂]."""

    gravity: float = 9.8
    max_episode_steps: int = 500

    observation_space = _symmetric(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    action_space = Discrete(3)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _uniform(key, -0.1, 0.1, (4,))
        return state, self._observe(state)

    def step(self, key: Array, state: Array, action: Array) -> Step:
        torque, dt = action - 1.0, 0.2

        def runge_kutta_stage(slope: Array, reach: Array) -> tuple[Array, Array]:
            slope = self._slope(state + reach * slope, torque)
            return slope, slope

        # A loop, because XLA would otherwise fuse each stage into all the later ones and repeat its sines.
        _, slopes = jax.lax.scan(runge_kutta_stage, jnp.zeros_like(state), dt * jnp.float32([0, 0.5, 0.5, 1]))
        state = state + dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        limit = self.observation_space.high[4:]
        state = jnp.concatenate([_wrap(state[:2]), jnp.clip(state[2:], -limit, limit)])
        raised = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, self._observe(state), raised - 1.0, raised, False

    def _slope(self, state: Array, torque: Array) -> Array:
        upper, lower, upper_spin, lower_spin = state
        sin, cos = jnp.sin(lower), jnp.cos(lower)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        lower_load = 0.5 * self.gravity * jnp.sin(upper + lower)
        upper_load = 1.5 * self.gravity * jnp.sin(upper) + lower_load - sin * lower_spin * (lower_spin / 2 + upper_spin)
        drive = torque + coupling / inertia * upper_load - 0.5 * upper_spin**2 * sin - lower_load
        lower_turn = drive / (1.25 - coupling**2 / inertia)
        return jnp.stack([upper_spin, lower_spin, -(coupling * lower_turn + upper_load) / inertia, lower_turn])

    def _observe(self, state: Array) -> Array:
        return jnp.concatenate([jnp.stack([jnp.cos(state[:2]), jnp.sin(state[:2])], axis=1).ravel(), state[2:]])


@records.register("mountain_car")
class MountainCar(Env):
    """Rock an underpowered car up a hill (Moore 1990). The state is [position, velocity]."""

    force: float = 0.001
    gravity: float = 0.0025
    max_episode_steps: int = 200

    observation_space = Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))
    action_space = Discrete(3)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jnp.stack([_uniform(key, -0.6, -0.4), jnp.float32(0)])
        return state, state

    def step(self, key: Array, state: Array, action: Array) -> Step:
        state, arrived = self._drive(state, action - 1.0, goal=0.5)
        return state, state, -1.0, arrived, False

    def _drive(self, state: Array, throttle: Array, goal: float) -> tuple[Array, Array]:
        velocity = jnp.clip(state[1] + throttle * self.force - self.gravity * jnp.cos(3 * state[0]), -0.07, 0.07)
        position = jnp.clip(state[0] + velocity, -1.2, 0.6)
        velocity = jnp.where(position <= -1.2, jnp.maximum(velocity, 0), velocity)
        return jnp.stack([position, velocity]), (position >= goal) & (velocity >= 0)


@records.register("mountain_car_continuous")
class MountainCarContinuous(MountainCar):
    """`MountainCar` with a throttle in [−1, 1] that costs fuel, and 100 for arriving."""

    force: float = 0.0015
    max_episode_steps: int = 999

    action_space = _symmetric(1)  # type: ignore[assignment]

    def step(self, key: Array, state: Array, action: Array) -> Step:
        state, arrived = self._drive(state, jnp.clip(action[0], -1, 1), goal=0.45)
        return state, state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived, False


@records.register("pendulum")
class Pendulum(Env):
    """Swing a rod upright and hold it there. The state is [θ, θ̇], with θ = 0 upright."""

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    max_episode_steps: int = 200

    observation_space = _symmetric(1, 1, 8)
    action_space = _symmetric(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _uniform(key, -1, 1, (2,)) * jnp.float32([math.pi, 1])
        return state, self._observe(state)

    def step(self, key: Array, state: Array, action: Array) -> Step:
        (angle, spin), torque, dt = state, jnp.clip(action[0], -2, 2), 0.05
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        turn = 1.5 * self.gravity / self.length * jnp.sin(angle) + 3 * torque / (self.mass * self.length**2)
        spin = jnp.clip(spin + dt * turn, -8, 8)
        state = jnp.stack([_wrap(angle + dt * spin), spin])  # Wrapped, since float32 is coarse after many turns.
        return state, self._observe(state), -cost, False, False

    def _observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])
