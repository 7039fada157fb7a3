"""An env that runs in Python, described so that an agent can hold it as static data."""

import contextlib
import dataclasses
import functools
import pickle
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import jax
from gymnasium.envs import registration
from gymnasium.vector import VectorEnv

from jaxrl import spaces
from jaxrl._base import UsageError, records, suggest
from jaxrl.envs.host import pettingzoo, worker
from jaxrl.envs.host.sessions import InProcess, InSubprocesses, Session, Vectorized, View, read_mask
from jaxrl.envs.protocol import EnvSpec

# A step of Gymnasium's vectorised CartPole costs as much as eight single ones, and its resets waste steps.
_LEAST_NATIVE_ENVS = 10


@dataclass
class Running:
    """An open session, what it shows, and the stored key of the one state that it can continue."""

    session: Session
    close: Callable[[], object]
    num_envs: int
    view: View | None = None
    continues: bytes | None = None


@records.register("host_env")
@jax.tree_util.register_static
@dataclass(frozen=True)
class HostEnv:
    """How to open a host env. Making one from a stored description opens nothing and imports nothing.

    Attributes:
        source: a Gymnasium or PettingZoo id, a callable that returns an env, or a vector env.
        options: keywords for the id or the callable.
        subprocesses: whether each env gets a process of its own.
        module: the one that was imported to register the id. It is only ever named in a message.
    """

    source: Any
    spec: EnvSpec
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    subprocesses: bool = field(default=False, metadata={"compared": False})
    module: str | None = field(default=None, metadata={"compared": False})
    _open: list[Running] = field(default_factory=list, init=False, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has no open envs."""
        return HostEnv, (self.source, self.spec, self.options, self.subprocesses, self.module)

    @property
    def is_prebuilt(self) -> bool:
        """Whether this is the user's own vector env, of which there is only one."""
        return isinstance(self.source, VectorEnv)

    @property
    def num_running(self) -> int:
        """How many envs `running` has open now."""
        return self._open[0].num_envs if self._open else 0

    def open(self, num_envs: int) -> Session:
        """A new session, which the caller closes."""
        if self.is_prebuilt:
            return Vectorized(self.source, self.spec, owned=False)
        if self.subprocesses:
            return InSubprocesses(self._packed(), num_envs, self.spec)
        make = factory(self.source, self.options)
        with contextlib.ExitStack() as opened:
            envs = [opened.enter_context(contextlib.closing(make())) for _ in range(num_envs)]
            if len({id(env.unwrapped) for env in envs}) < num_envs:
                raise UsageError(f"{self.spec.name} returns the same env on each call; make a new one every time.")
            opened.pop_all()
        return InProcess(envs, self.spec)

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
        """The id's own vector env, if it has one that pays and that shows what a single env shows."""
        is_id = isinstance(self.source, str) and self.source in gymnasium.registry
        if not is_id or self.subprocesses or self.spec.masked or num_envs < _LEAST_NATIVE_ENVS:
            return None
        try:
            vector = gymnasium.make_vec(self.source, num_envs, "vector_entry_point", **self.options)
        except (gymnasium.error.Error, TypeError):  # It has none, or none that takes these options or wrappers.
            return None
        with contextlib.suppress(UsageError):
            found = _spec(vector, vector.single_observation_space, vector.single_action_space)
            if dataclasses.replace(found, name=self.spec.name) == self.spec:
                return Vectorized(vector, self.spec, owned=True)
        vector.close()
        return None

    def _packed(self) -> bytes:
        # `factory` may refer to this module, which would make each worker import JAX.
        is_plain = callable(self.source) and not self.spec.agents
        make = functools.partial(self.source, **self.options) if is_plain else factory(self.source, self.options)
        try:
            return worker.pack(make)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"What makes {self.spec.name} cannot be sent to a subprocess ({error}); let it open such things itself."
            ) from error


def describe(source: Any, options: dict[str, Any], subprocesses: bool) -> HostEnv:
    """Look at one env of `source` to learn its spaces, and whether it has masks."""
    if isinstance(source, VectorEnv):
        if options or subprocesses:
            raise UsageError("A vector env is already built, so it takes no options; pass an id or a callable.")
        spec = _spec(source, source.single_observation_space, source.single_action_space)
        masks = source.reset()[1].get("action_mask")
        return HostEnv(source, _with_mask(spec, None if masks is None else masks[0]))
    try:
        env = factory(source, options)()
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"{source} cannot be made: {error}") from error
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        if not options or isinstance(error, UsageError):
            raise
        cause = str(error).partition(" was raised")[0]  # Gymnasium goes on to repeat the options.
        raise UsageError(f"{source} does not take the options {options}: {cause}") from error
    if isinstance(env, VectorEnv):
        return describe(env, {}, subprocesses)
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"The callable returned a {type(env).__name__}; it must return a Gymnasium or PettingZoo env.")
    try:
        spec = _spec(env, env.observation_space, env.action_space)
        first = env.reset(seed=0)
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)):
            raise UsageError(f"{spec.name}.reset must return (obs, info), with a dict for info.")
        return HostEnv(source, _with_mask(spec, first[1].get("action_mask")), options, subprocesses)
    finally:
        env.close()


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


def _spec(env: gymnasium.Env | VectorEnv, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> EnvSpec:
    if isinstance(env, pettingzoo.AllAgents):
        name, agents = env.name, env.agents
    else:
        name, agents = env.spec.id if env.spec else type(env.unwrapped).__name__, ()
    return EnvSpec(
        name,
        spaces.from_gymnasium(observation_space, f"observation space of {name}"),
        spaces.from_gymnasium(action_space, f"action space of {name}"),
        agents=agents,
    )


def _with_mask(spec: EnvSpec, mask: object) -> EnvSpec:
    if mask is None:
        return spec
    read_mask(spec, mask)
    return dataclasses.replace(spec, masked=True)
