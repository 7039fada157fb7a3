"""An env that runs in Python, described so that an agent can hold it as static data."""

import contextlib
import dataclasses
import functools
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import jax
from gymnasium.envs import registration

from jaxrl import spaces
from jaxrl._base import UsageError, records, suggest, x64
from jaxrl.envs.host import mask_search, pettingzoo, stacking, vector, worker, wrappers
from jaxrl.envs.host.sessions import InProcess, InSubprocesses, Session, View, checked_reset
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import masks

# A step of Gymnasium's vectorised CartPole costs as much as eight single ones, and its resets waste steps.
_LEAST_NATIVE_ENVS = 10


@dataclass
class Running:
    """An open session, its latest observations, and the stored key of the only state that may continue it."""

    session: Session
    close: Callable[[], object]
    num_envs: int
    view: View | None = None
    continues: bytes | None = None
    has_warned: bool = False


@records.register("host_env")
@jax.tree_util.register_static
@dataclass(frozen=True)
class HostEnv:
    """How to open a host env. Making one from a stored description opens nothing and imports nothing.

    Attributes:
        source: a Gymnasium or PettingZoo id, a callable that returns an env, or a vector env.
        spec: it is `masked` if the env gives `info["action_mask"]`, whether or not that is the `mask` in use.
        options: keywords for the id or the callable.
        subprocesses: whether each env gets a process of its own.
        mask: where the mask comes from, as in `Network.action_mask`.
        mask_fault: what is wrong with a `mask` that was found, and not chosen.
        mask_hint: where the env seems to have a mask in a form that is not read.
        wrappers: the names of the env's wrappers that `host.wrappers` warns about.
        module: the module that was imported to register the id. It is only used in messages, and never imported.
    """

    source: Any
    spec: EnvSpec
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    subprocesses: bool = field(default=False, metadata={"compared": False})
    mask: masks.MaskSource = field(default=None, metadata={"compared": False})
    mask_fault: str = field(default="", metadata={"compared": False})
    mask_hint: str = field(default="", metadata={"compared": False})
    wrappers: tuple[str, ...] = field(default=(), metadata={"compared": False})
    module: str | None = field(default=None, metadata={"compared": False})
    _open: list[Running] = field(default_factory=list, init=False, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has no open envs."""
        return HostEnv, tuple(records.fields(self).values())

    @property
    def is_prebuilt(self) -> bool:
        """Whether this is the user's own vector env, of which there is only one."""
        return vector.is_vector_env(self.source)

    @property
    def spec_in_use(self) -> EnvSpec:
        """`spec`, which is `masked` if sessions give a mask beside the observation."""
        is_named = masks.is_beside_observation(self.mask)
        return dataclasses.replace(self.spec, masked=self.mask is not False and (is_named or self.spec.masked))

    def with_mask(self, source: masks.MaskSource) -> "HostEnv":
        """This env with its mask from `source`. One that has not been seen yet is tried on one env."""
        if source == self.mask:
            if self.mask_fault:
                raise UsageError(f"{self.mask_fault.rstrip('.')}, or set network.action_mask=False to ignore it.")
            return self
        env = dataclasses.replace(self, mask=source, mask_fault="")
        if masks.is_beside_observation(source):
            with contextlib.closing(dataclasses.replace(env, subprocesses=False).open(1)) as session:
                session.reset(0)
        return env

    @property
    def num_running(self) -> int:
        """How many envs `running` has open now."""
        return self._open[0].num_envs if self._open else 0

    @x64.as_the_user_set_it
    def open(self, num_envs: int) -> Session:
        """A new session, which the caller closes."""
        if self.is_prebuilt:
            return vector.Vectorized(self.source, self.spec_in_use, self.mask, owned=False)
        if self.subprocesses:
            return InSubprocesses(self._packed(), num_envs, self.spec_in_use, self.mask)
        make = factory(self.source, self.options)
        with contextlib.ExitStack() as opened:
            envs = [opened.enter_context(contextlib.closing(make())) for _ in range(num_envs)]
            if len({id(env.unwrapped) for env in envs}) < num_envs:
                raise UsageError(f"{self.spec.name} returns the same env on each call; make a new one every time.")
            opened.pop_all()
        return InProcess(envs, self.spec_in_use, self.mask)

    def running(self, num_envs: int) -> Running:
        """The session that training steps. It opens on first use, and closes with `close` or with this object."""
        if self._open and self._open[0].num_envs != num_envs:
            self.close()
        if not self._open:
            session = self._native(num_envs) or self.open(num_envs)
            self._open.append(Running(session, weakref.finalize(self, session.close), num_envs))
        return self._open[0]

    def close(self) -> None:
        """Close the envs and end their processes. A vector env that you passed in is left open."""
        while self._open:
            self._open.pop().close()

    def _native(self, num_envs: int) -> Session | None:
        """The id's native vector env, if it has one that is faster and has the same spaces as a single env."""
        is_id = isinstance(self.source, str) and self.source in gymnasium.registry
        if not is_id or self.subprocesses or self.spec_in_use.masked or num_envs < _LEAST_NATIVE_ENVS:
            return None
        try:
            native = gymnasium.make_vec(self.source, num_envs, "vector_entry_point", **self.options)
        except (gymnasium.error.Error, TypeError):  # It has none, or none that takes these options or wrappers.
            return None
        with contextlib.suppress(UsageError):
            if _spec(self.spec.name, native.single_observation_space, native.single_action_space) == self.spec_in_use:
                return vector.Vectorized(native, self.spec_in_use, self.mask, owned=True)
        native.close()
        return None

    def _packed(self) -> bytes:
        # `factory` may refer to this module, which would make each worker import JAX.
        is_plain = callable(self.source) and not self.spec.agents
        make = functools.partial(self.source, **self.options) if is_plain else factory(self.source, self.options)
        try:
            return worker.pack(make)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"The function that makes {self.spec.name} cannot be sent to a subprocess ({error}); create such "
                "objects inside the function."
            ) from error


@x64.as_the_user_set_it
def describe(source: Any, options: dict[str, Any], subprocesses: bool) -> HostEnv:
    """Look at one env of `source` to learn its spaces, where it has a mask, and which wrappers it has."""
    if vector.is_vector_env(source):
        if options or subprocesses:
            raise UsageError("A vector env is already built, so it takes no options; pass an id or a callable.")
        driver = vector.driver_of(source)
        spec, (obs, all_infos) = _spec(driver.name, *driver.spaces), driver.reset(None)
        stacking.converter(spec.observation_space, source.num_envs, spec.name)(obs)
        by_method = {name: lambda name=name: driver.call(name)[0] for name in masks.NAMES if driver.has_method(name)}
        first_info = vector.row_of(all_infos, 0, (*masks.NAMES, *masks.LOOSE_NAMES))
        return HostEnv(source, wrappers=wrappers.names(source), **mask_search.find(spec, first_info, by_method))
    try:
        env = factory(source, options)()
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"{source} cannot be made: {error}") from error
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        if not options or isinstance(error, UsageError):
            raise
        cause = str(error).partition(" was raised")[0]  # Gymnasium goes on to repeat the options.
        raise UsageError(f"{source} does not take the options {options}: {cause}") from error
    if vector.is_vector_env(env):
        return describe(env, {}, subprocesses)
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"The callable returned a {type(env).__name__}; it must return a Gymnasium or PettingZoo env.")
    with contextlib.closing(env):
        if isinstance(env, pettingzoo.AllAgents):
            name, agents = env.name, env.agents
        else:
            name, agents = env.spec.id if env.spec else type(env.unwrapped).__name__, ()
        if callable(env.observation_space):  # The wrapper of PettingZoo's tutorials gets its spaces when it is reset.
            env.reset(seed=0)
        spec = dataclasses.replace(_spec(name, env.observation_space, env.action_space), agents=agents)
        try:
            obs, info = checked_reset(name, env.reset(seed=0))
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise UsageError(f"{error}; define it as reset(self, *, seed=None, options=None).") from error
        stacking.stacker(spec.observation_space, 1, name)([obs])
        by_method = {name: env.get_wrapper_attr(name) for name in masks.NAMES if worker.has_method(env, name)}
        found = mask_search.find(spec, info or {}, by_method)
        found["mask_hint"] = mask_search.hint(spec, env, info or {})
        return HostEnv(source, options=options, subprocesses=subprocesses, wrappers=wrappers.names(env), **found)


def factory(source: Any, options: dict[str, Any]) -> Callable[[], gymnasium.Env]:
    """A function that makes one env, also in a fresh process that has not registered the id."""
    if isinstance(source, str) and not source.startswith(pettingzoo.PREFIX):
        return functools.partial(gymnasium.make, find_gymnasium(source), **{"disable_env_checker": True, **options})
    return functools.partial(_call, pettingzoo.constructor(source) if isinstance(source, str) else source, options)


def _call(make: Callable[..., object], options: dict[str, Any]) -> gymnasium.Env:
    return pettingzoo.adapted(make(**options))


def find_gymnasium(env_id: str, others: tuple[str, ...] = ()) -> registration.EnvSpec:
    """The registered env `env_id`. An unknown one is refused with the nearest id, `others` included."""
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]
    versions = [spec for spec in gymnasium.registry.values() if spec.id == f"{env_id}-v{spec.version}"]
    hint = f"did you mean {versions[-1].id!r}?" if versions else suggest(env_id, [*gymnasium.registry, *others])
    if hint.startswith("choose"):
        hint = "use a built-in id such as CartPole-v1, or module:id for an env that a package registers on import."
    raise UsageError(f"Unknown env {env_id!r}; {hint}")


def _spec(name: str, observation_space: object, action_space: object) -> EnvSpec:
    return EnvSpec(
        name,
        spaces.from_gymnasium(observation_space, f"observation space of {name}"),
        spaces.from_gymnasium(action_space, f"action space of {name}"),
    )
