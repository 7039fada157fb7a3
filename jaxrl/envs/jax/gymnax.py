"""gymnax 1.x envs, such as MinAtar's games."""

import functools
import importlib
import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Self

import gymnasium
import jax
from flax import struct
from jax import Array

from jaxrl._base import Action, Observation, PyTree, UsageError, checks, records, suggest
from jaxrl.envs.jax import adapters
from jaxrl.envs.protocol import StepResult

_INSTALL = "run pip install --no-deps 'gymnax>=1.0.1' and pip install matplotlib seaborn"


@records.register("gymnax")
class Gymnax(adapters.Adapter):
    """A gymnax env. It bypasses gymnax's automatic reset, so the final observation is the true one.

    Attributes:
        options: the constructor's keywords, and the fields of `EnvParams` that are not floats.
        params: the float fields of `EnvParams`. They are leaves, so `env.params.gravity` can be swept.
    """

    prefix = "gymnax:"

    params: dict[str, object] = struct.field(default_factory=dict)

    @property
    def observation_space(self) -> gymnasium.Space:
        env, params = self._made()
        return _gymnax().environments.spaces.gymnax_space_to_gym_space(env.observation_space(params))

    @property
    def action_space(self) -> gymnasium.Space:
        env, params = self._made()
        return _gymnax().environments.spaces.gymnax_space_to_gym_space(env.action_space(params))

    @adapters.broadcasting
    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        env, params = self._made()
        obs, state = env.reset_env(key, params)
        return state, obs

    @adapters.broadcasting
    def step(self, key: Array, state: PyTree, action: Action) -> StepResult:
        env, params = self._made()
        obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return state, obs, reward, terminated, env.is_truncated(state, params)

    def configured(self, options: Mapping[str, object]) -> Self:
        given = {**self.options, **self.params, **adapters.flattened(options)}
        plain = _construct(self.name, ())
        defaults = {**records.fields(plain.default_params), **_keywords(plain)}
        checks.known_settings(self.id, given, defaults)
        given = {name: adapters.checked_option(name, value, defaults[name]) for name, value in given.items()}
        leaves = [name for name in defaults if type(defaults[name]) is float and name not in _keywords(plain)]
        static = self.replace(options={name: given[name] for name in given if name not in leaves}, params={})
        params = static._made()[1]
        return static.replace(params={name: given.get(name, float(getattr(params, name))) for name in leaves})

    def _made(self) -> tuple[Any, Any]:
        """gymnax's env and its `EnvParams`."""
        keywords = _keywords(_construct(self.name, ()))
        env = _construct(self.name, tuple(item for item in self.options.items() if item[0] in keywords))
        fields = {name: value for name, value in self.options.items() if name not in keywords}
        return env, env.default_params.replace(**fields, **self.params)


def _gymnax() -> ModuleType:
    try:
        gymnax = importlib.import_module("gymnax")
    except ModuleNotFoundError as error:
        raise adapters.MissingLibraryError(f"A gymnax: env needs {error.name}; {_INSTALL}.") from error
    if not hasattr(gymnax.environments.environment.Environment, "is_truncated"):
        raise adapters.MissingLibraryError(
            "This gymnax is older than 1.0 (a plain pip install picks 0.0.9), so it cannot tell a time limit from "
            f"a true end; {_INSTALL}."
        )
    return gymnax


@functools.cache
def _construct(name: str, keywords: tuple[tuple[str, object], ...]) -> Any:
    gymnax = _gymnax()
    if name not in gymnax.registered_envs:
        raise UsageError(f"gymnax has no env {name!r}; {suggest(name, gymnax.registered_envs)}")
    # The env is kept, so its tables must not belong to a trace that happens to be running.
    with jax.ensure_compile_time_eval():
        try:
            return gymnax.make(name, **dict(keywords))[0]
        except (TypeError, ValueError) as error:
            raise UsageError(f"gymnax cannot make {name} with {dict(keywords)}: {error}") from error


def _keywords(env: object) -> dict[str, object]:
    """The keywords of the constructor of `env`, with their defaults."""
    return {name: parameter.default for name, parameter in inspect.signature(type(env)).parameters.items()}
