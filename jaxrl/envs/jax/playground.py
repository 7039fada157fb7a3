"""MuJoCo Playground's envs, simulated by MJX's JAX implementation."""

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Action, Observation, PyTree, UsageError, checks, extras, records, suggest
from jaxrl.envs.jax import adapters
from jaxrl.envs.protocol import StepResult


@records.register("playground")
class Playground(adapters.Adapter):
    """A Playground env without Brax's wrappers, so every episode gets a new start and keeps its last observation.

    Attributes:
        options: entries of the env's config by dotted name, such as `episode_length` or `noise_config.level`.
    """

    prefix = "playground:"
    expensive_reset = True  # It runs a pass of the physics.

    @property
    def observation_space(self) -> gymnasium.Space:
        def box(shape: int | tuple[int, ...]) -> gymnasium.Space:
            return gymnasium.spaces.Box(-np.inf, np.inf, (shape,) if isinstance(shape, int) else shape)

        size = _observation_size(self.name, self.options)
        return gymnasium.spaces.Dict({key: box(size[key]) for key in size}) if isinstance(size, Mapping) else box(size)

    @property
    def action_space(self) -> gymnasium.Space:
        return gymnasium.spaces.Box(-1, 1, (_load(self.name, self.options).action_size,))

    @property
    def max_episode_steps(self) -> int:
        """Playground counts `episode_length` in steps of the env, and an action may be held for several."""
        config = _config(self.name, self.options)
        return -(-config.episode_length // config.action_repeat)

    @adapters.broadcasting
    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        # The env keeps its key in its state, and a checkpoint holds only plain arrays.
        state = _load(self.name, self.options).reset(jax.random.bits(key, (2,), jnp.uint32))
        return state, state.obs

    @adapters.broadcasting
    def step(self, key: Array, state: PyTree, action: Action) -> StepResult:
        env = _load(self.name, self.options)

        def advance(state: PyTree) -> PyTree:
            return env.step(jax.tree.map(lambda leaf: leaf, state), action)  # It writes into the dicts it is given.

        state = advance(state)
        reward = state.reward
        for _ in range(_config(self.name, self.options).action_repeat - 1):
            later = advance(state)
            reward += jnp.where(state.done, 0.0, later.reward)
            state = jax.tree.map(functools.partial(jnp.where, state.done != 0), state, later)
        # These envs end an episode whose simulation blew up. Nothing is bootstrapped from there, so zeros do no harm.
        obs, reward = jax.tree.map(
            lambda x: jnp.where((state.done != 0) & ~jnp.isfinite(x), 0.0, x), (state.obs, reward)
        )
        return state, obs, reward, state.done, False

    def configured(self, options: Mapping[str, object]) -> Self:
        given = {**self.options, **adapters.flattened(options)}
        defaults = adapters.flattened(_config(self.name, {}).to_dict(), ())
        checks.known_settings(self.id, given, defaults)
        checked = {name: adapters.checked_option(name, value, defaults[name]) for name, value in given.items()}
        return self.replace(options=checked)


def _registry() -> ModuleType:
    try:
        return extras.require("mujoco_playground", "playground", "A playground: env").registry
    except UsageError as error:
        raise adapters.MissingLibraryError(str(error)) from error


def _config(name: str, options: Mapping[str, object]) -> Any:
    registry = _registry()
    known = [*registry.dm_control_suite.ALL_ENVS, *registry.locomotion.ALL_ENVS, *registry.manipulation.ALL_ENVS]
    if name not in known:
        raise UsageError(f"MuJoCo Playground has no env {name!r}; {suggest(name, known)}")
    config = registry.get_default_config(name)
    try:
        config.update_from_flattened_dict({"impl": "jax", **options})
    except (TypeError, KeyError) as error:
        raise UsageError(f"{name} cannot take the options {dict(options)}: {str(error).splitlines()[0]}") from error
    if config.impl != "jax" or config.get("vision"):
        raise UsageError(
            "Playground's impl='warp' and its vision share arrays between envs, which cannot be reset one by one; "
            "leave impl and vision out."
        )
    for setting in ("episode_length", "action_repeat"):
        checks.count(setting, config[setting])
    return config


@functools.cache
@adapters.broadcasting
def _load(name: str, options: Mapping[str, object]) -> Any:
    # The env is kept, so its model must not belong to a trace that happens to be running.
    with jax.ensure_compile_time_eval():
        return _registry().load(name, _config(name, options))


@functools.cache
@adapters.broadcasting
def _observation_size(name: str, options: Mapping[str, object]) -> PyTree:
    """The env's observation size. It is cached, because Playground traces a whole reset to find it."""
    return _load(name, options).observation_size
