"""`make`, which turns an id, a class or a function into an env that the library can step."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import Action, Observation, PyTree, UsageError, checks, suggest
from jaxrl.envs.host import host_env, modules, pettingzoo, vector, wrappers
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.jax import adapters, batched, classic, miscoordination, particles, tasks
from jaxrl.envs.jax.gymnax import Gymnax
from jaxrl.envs.jax.playground import Playground
from jaxrl.envs.protocol import Env, EnvSpec, StepResult
from jaxrl.envs.unity.env import UnityEnv
from jaxrl.spaces import masks

AnyEnv = Env | HostEnv | UnityEnv
BUILT_IN: dict[str, type[Env]] = {
    "CartPole-v1": classic.CartPole,
    "Acrobot-v1": classic.Acrobot,
    "MountainCar-v0": classic.MountainCar,
    "MountainCarContinuous-v0": classic.MountainCarContinuous,
    "Pendulum-v1": classic.Pendulum,
    "DeepSea": tasks.DeepSea,
    "CueRecall": tasks.CueRecall,
    "TwoGoals": tasks.TwoGoals,
    "simple_spread": particles.SimpleSpread,
    "simple_speaker_listener": particles.SimpleSpeakerListener,
    "simple_tag": particles.SimpleTag,
    "Miscoordination": miscoordination.Miscoordination,
}
ADAPTERS = (Gymnax, Playground)
PREFIXES = ("gymnasium", "gymnax", "playground", "pettingzoo")


def make(env: Any, /, *, subprocesses: bool = False, **options: object) -> AnyEnv:
    """Make an env for a builder such as `ppo.standard`. Builders call this, so you need it only to pass options.

    Args:
        env: one of these. A built-in id such as "CartPole-v1". A Gymnasium id, where "gymnasium:ID" skips the built-in
            env of that name and "module:ID" first imports the module that registers it. "module:Name" for an env class
            or a function in a module. "gymnax:ID" or "playground:ID" for an env of those libraries. "pettingzoo:module"
            for a module with a `parallel_env`. A `jaxrl.Env`. A vector env of Gymnasium, SuperSuit or
            Stable-Baselines3. A function that returns a Gymnasium env or a PettingZoo parallel env.
        subprocesses: run each host env in its own process. This helps when a step takes a millisecond or more.
        **options: fields of a JAX env, settings of a gymnax or Playground env, or keywords for a host env.

    >>> make("Pendulum-v1", gravity=3.7).gravity
    3.7
    """
    checks.flag("subprocesses", subprocesses)
    if isinstance(env, UnityEnv):
        if options or subprocesses:
            raise UsageError(f"{env.spec.name} is a Unity game that already runs; give its options to unity.connect.")
        return env
    if isinstance(env, HostEnv):
        if not (options or subprocesses):
            return env
        changed = host_env.describe(env.source, env.options | options, subprocesses or env.subprocesses)
        return dataclasses.replace(changed, module=env.module)
    if isinstance(env, str):
        if env.startswith(pettingzoo.PREFIX):
            return host_env.describe(pettingzoo.find(env), options, subprocesses)
        if adapter := _adapter(env):
            env = adapter(env)
        elif env in BUILT_IN:
            env = BUILT_IN[env]
        elif (own := _attribute(env)) is not None:
            env = own
        else:
            module = env.removeprefix("gymnasium:").rpartition(":")[0] or None
            return dataclasses.replace(host_env.describe(_gymnasium_id(env), options, subprocesses), module=module)
    if isinstance(env, gymnasium.Env):
        raise UsageError(f"{env} is one live env; pass its id, a vector env, or a callable: lambda: gymnasium.make(…).")
    if pettingzoo.is_pettingzoo(env):
        pettingzoo.adapted(env)  # This raises a more useful error for a turn-based env.
        raise UsageError(f"{env} is one live env; pass a pettingzoo: id, or a callable such as its parallel_env.")
    if isinstance(env, type) and issubclass(env, Env):
        env = env()
    if vector.is_vector_env(env) or (callable(env) and not isinstance(env, Env)):
        return host_env.describe(env, options, subprocesses)
    if not isinstance(env, Env):
        for method, prefix in [("step_env", "gymnax:"), ("mjx_model", "playground:")]:
            if hasattr(type(env), method):
                raise UsageError(f"Register {type(env).__name__} with its library, and pass {prefix} and its id.")
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise UsageError(f"env={env!r} must be an id, a jaxrl.Env, a vector env or a callable that returns an env.")
        env = _Static(env)
    if subprocesses:
        raise UsageError(f"{name_of(env)} runs in JAX, so it has no subprocesses; put gymnasium: before a host id.")
    return env.configured(options) if isinstance(env, adapters.Adapter) else _with_options(env, options)


def describe(env: AnyEnv) -> EnvSpec:
    if isinstance(env, UnityEnv):
        return env.spec
    return env.spec_in_use if isinstance(env, HostEnv) else batched.describe(env, name_of(env))


def has_usual_mask(env: AnyEnv) -> bool:
    """Whether `env` gives `info["action_mask"]`, or in JAX has the method `action_mask`."""
    return (env.spec if isinstance(env, HostEnv) else describe(env)).masked


def offered_mask(env: AnyEnv, preferred: masks.MaskSource = None) -> masks.MaskSource:
    """Where `env` gives a mask outside its observation, or None for the usual place.

    `preferred` is where a trained policy got its mask, and is taken if this env has one there too.
    """
    if not isinstance(env, HostEnv):
        return None
    if masks.is_beside_observation(preferred) and preferred != env.mask:
        try:
            return env.with_mask(preferred).mask
        except UsageError as error:
            if not env.spec_in_use.masked:
                warnings.warn(
                    f"The policy was trained with the mask {preferred}, and acts without one: {error}", stacklevel=2
                )
    return None if masks.key_in("obs", env.mask) else env.mask


def warn_of_wrappers(env: AnyEnv, use: wrappers.Use) -> None:
    if isinstance(env, HostEnv):
        wrappers.warn(env.spec.name, env.wrappers, use)


def with_mask(env: AnyEnv, spec: EnvSpec, source: masks.MaskSource) -> tuple[AnyEnv, EnvSpec]:
    """`env` and its `spec`, with the mask that `source` names in place of any that was found."""
    if isinstance(env, HostEnv):
        if source is None and not env.spec.masked and (hint := env.mask or env.mask_hint):
            warnings.warn(
                f"{env.spec.name} seems to have an action mask in {hint}, which is not obeyed, so forbidden actions "
                "may be taken. Train with network.action_mask='obs.KEY', 'info.KEY' or 'env.METHOD' for an array with "
                "an entry for each action, or with False to ignore it.",
                stacklevel=2,
            )
        env = env.with_mask(source)
        return env, env.spec_in_use
    if masks.is_beside_observation(source) and not (spec.masked and source == "env.action_mask"):
        raise UsageError(
            f"action_mask={source!r}, but {spec.name} runs in JAX, where a mask is a part of the observation or comes "
            "from the method action_mask(state); leave the setting out."
        )
    return env, dataclasses.replace(spec, masked=False) if source is False else spec


def name_of(env: Env) -> str:
    """The id of a built-in or adapted env, or else the name of its class."""
    if isinstance(env, adapters.Adapter):
        return env.id
    kind = type(env.env if isinstance(env, _Static) else env)
    return next((name for name, built_in in BUILT_IN.items() if kind is built_in), kind.__name__)


def id_of(env: AnyEnv) -> str:
    """The id that `make` takes for a built-in env, or for a host env that was made from one."""
    if not isinstance(env, HostEnv):
        return env.spec.name if isinstance(env, UnityEnv) else name_of(env)
    return f"gymnasium:{env.source}" if env.source in BUILT_IN else env.source


def imports_module(env_id: str) -> bool:
    """Whether `make(env_id)` would import a module that the id's own text chooses."""
    if env_id.startswith(pettingzoo.PREFIX):
        return not pettingzoo.is_known(env_id)
    return ":" in env_id.removeprefix("gymnasium:") and not _adapter(env_id)


def _adapter(env_id: str) -> type[adapters.Adapter] | None:
    return next((adapter for adapter in ADAPTERS if env_id.startswith(adapter.prefix)), None)


def _attribute(name: str) -> object:
    """For `module:Name`, the env class or function of that name, unless the module registers it as an id."""
    module, _, attribute = name.removeprefix("gymnasium:").rpartition(":")
    if not module:
        return None
    if not all(part.isidentifier() for part in module.split(".")):
        raise UsageError(f"{module!r} in {name!r} is not a module name or a prefix; {suggest(module, PREFIXES)}")
    if (imported := modules.imported(module, name)) is None:
        raise UsageError(f"{module!r} in {name!r} is not an installed module or a prefix; {suggest(module, PREFIXES)}")
    if attribute in gymnasium.registry or not attribute.isidentifier():
        return None
    if hasattr(imported, attribute):
        return getattr(imported, attribute)
    kinds = (Env, gymnasium.Env)
    own = [key for key, x in vars(imported).items() if isinstance(x, type) and issubclass(x, kinds) and x not in kinds]
    if own and not any(spec.name == attribute for spec in gymnasium.registry.values()):
        raise UsageError(f"The module {module} has no env {attribute!r}; {suggest(attribute, own)}")
    return None


def _gymnasium_id(name: str) -> str:
    return host_env.find_gymnasium(name.rpartition(":")[2], tuple(BUILT_IN)).id


def _with_options(env: Env, options: dict[str, object]) -> Env:
    def default_of(field: dataclasses.Field[object]) -> object:
        """`speed: float = 1` takes any number, though its default is an int."""
        return float(field.default) if type(field.default) is int and field.type in (float, "float") else field.default

    defaults = {field.name: default_of(field) for field in dataclasses.fields(env) if field.init}
    checks.known_settings(name_of(env), options, defaults)
    options = {name: adapters.checked_option(name, value, defaults[name]) for name, value in options.items()}
    return dataclasses.replace(env, **options) if options else env


class _Static(Env):
    """An object that has the methods of `Env` without being one. All of it is static."""

    env: Any = struct.field(pytree_node=False)

    observation_space = property(lambda self: getattr(self.env, "observation_space", None))
    action_space = property(lambda self: getattr(self.env, "action_space", None))
    max_episode_steps = property(lambda self: getattr(self.env, "max_episode_steps", None))
    agents = property(lambda self: getattr(self.env, "agents", ()))
    expensive_reset = property(lambda self: getattr(self.env, "expensive_reset", None))

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        return self.env.reset(key)

    def step(self, key: Array, state: PyTree, action: Action) -> StepResult:
        return self.env.step(key, state, action)

    def action_mask(self, state: PyTree) -> Array | None:
        return self.env.action_mask(state) if hasattr(self.env, "action_mask") else None

    def agents_present(self, state: PyTree) -> Array | None:
        return self.env.agents_present(state) if hasattr(self.env, "agents_present") else None

    def episode_metrics(self, state: PyTree) -> Mapping[str, ArrayLike]:
        return self.env.episode_metrics(state) if hasattr(self.env, "episode_metrics") else {}
