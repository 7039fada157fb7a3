"""Acting for all agents of one behaviour, and pairing each decision with what comes of it."""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl._base import Observation, PyTree, keys
from jaxrl.backend import forms
from jaxrl.envs import EnvSpec
from jaxrl.envs.unity.steps import Actions, Reports, Step
from jaxrl.experience.source import Actor
from jaxrl.policies import Policy
from jaxrl.spaces import encoding


class CriticMemory(Protocol):
    """A pytree that takes a critic's memory [n, M] one step further. None is the memory at an episode's start."""

    def __call__(self, obs: Observation, memory: Array | None) -> Array: ...


class Decision(NamedTuple):
    """What one agent saw and did. A field that the game or the actor does not have is None.

    Attributes:
        obs: an array for each sensor.
        mask: [N], true for the allowed choices.
        continuous: [C], as the game received it.
        discrete: [K], likewise.
        sample: [C], the raw draw behind `continuous`.
        log_prob: [C + K], under the policy that acted.
        memory: [M], the actor's before it decided.
        critic_memory: that of a separate critic.
    """

    obs: tuple[np.ndarray, ...]
    mask: np.ndarray | None
    continuous: np.ndarray
    discrete: np.ndarray
    sample: np.ndarray | None
    log_prob: np.ndarray | None
    memory: np.ndarray | None
    critic_memory: np.ndarray | None


class Row(NamedTuple):
    """A decision, and the same agent's next report. It `is_first` if its episode begins with it."""

    agent: int
    is_first: bool
    decision: Decision
    reward: float
    group_reward: float | None
    next_obs: tuple[np.ndarray, ...]
    next_mask: np.ndarray | None
    terminated: bool
    truncated: bool

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class _Waiting(NamedTuple):
    """A decision whose outcome is not known yet, and the actor's and the critic's memories after it."""

    decision: Decision
    is_first: bool
    memories: tuple[np.ndarray | None, ...]


class Player:
    """Gives the actions for one behaviour in one batched call, whatever builds its agents are in.

    For each step of the game, call `observe`, and then `act` if the behaviour has decisions to make.

    Attributes:
        entropy: the mean of the last decisions, if the actor is a `Policy`.
    """

    def __init__(self, spec: EnvSpec, seed: int) -> None:
        self.spec, self.entropy = spec, np.nan
        self._generator = np.random.default_rng(seed)
        self._waiting: dict[int, _Waiting] = {}
        self._structure: PyTree = jax.tree.structure(None)
        self._sizes: list[int] = []

    def use(self, actor: Actor, critic: CriticMemory | None = None, deterministic: bool = False) -> None:
        """Act with `actor` from now on. The agents keep their memories."""
        leaves, structure = jax.tree.flatten((actor, critic))
        self._leaves = [leaf if isinstance(leaf, Array) else jnp.asarray(leaf) for leaf in leaves]
        self._deterministic = deterministic
        if structure != self._structure:  # With the same object, `jit` need not compare the two at every tick.
            self._structure, one_obs = structure, encoding.zeros(self.spec.observation_space, (1,))
            shapes = jax.eval_shape(lambda: (actor.initial_memory(1), critic and critic(one_obs, None)))
            self._no_memories = tuple(x and np.zeros(x.shape[1:], np.float32) for x in shapes)

    def observe(self, step: Step) -> list[Row]:
        """The rows that `step` completes. A report that follows no decision completes none, and its reward is lost."""
        if step.is_reset:
            self._waiting.clear()
        rows = self._completed(step.endings.get(self.spec.name), ends=True)
        return rows + self._completed(step.decisions.get(self.spec.name), ends=False)

    def act(self, reports: Reports) -> Actions:
        count, before = len(reports.agents), [self._waiting.get(agent) for agent in reports.agents]
        memories = tuple(
            None if blank is None else np.array([blank if x is None else x.memories[k] for x in before])
            for k, blank in enumerate(self._no_memories)
        )
        inputs = self._padded((reports.obs, reports.mask, memories), count)
        key = self._generator.integers(2**32, size=2, dtype=np.uint32)
        results = _decide(self.spec, self._structure, self._deterministic, self._leaves, key, *inputs)
        continuous, discrete, sample, log_prob, entropy, *after = (
            None if array is None else np.asarray(array)[:count] for array in results
        )
        assert continuous is not None and discrete is not None
        self.entropy = np.nan if entropy is None else entropy.mean()
        fields = reports.mask, continuous, discrete, sample, log_prob, *memories
        decisions = map(Decision, zip(*reports.obs, strict=True), *(_rows(field, count) for field in fields))
        afters = zip(*(_rows(memory, count) for memory in after), strict=True)
        for agent, decision, earlier, own in zip(reports.agents, decisions, before, afters, strict=True):
            self._waiting[agent] = _Waiting(decision, earlier is None, own)
        return Actions(continuous, discrete)

    def _completed(self, reports: Reports | None, ends: bool) -> list[Row]:
        if reports is None:
            return []
        rows, take = [], self._waiting.pop if ends else self._waiting.get
        numbers = (x.tolist() for x in (reports.reward, reports.group_reward, reports.grouped, reports.interrupted))
        seen = zip(*reports.obs, strict=True), _rows(None if ends else reports.mask, len(reports.agents))
        for agent, reward, shared, is_grouped, is_cut, obs, mask in zip(reports.agents, *numbers, *seen, strict=True):
            if (waiting := take(agent, None)) is not None:
                outcome = reward, shared if is_grouped or shared else None, obs, mask
                flags = ends and not is_cut, ends and is_cut
                rows.append(Row(agent, waiting.is_first, waiting.decision, *outcome, *flags))
        return rows

    def _padded(self, inputs: PyTree, count: int) -> PyTree:
        """`inputs` [count, ...] with rows added up to a size that has been compiled, or else to a new one.

        A new size is exact the first time, since most games never change it. After that it is a power of two.
        """
        if count in self._sizes:
            return inputs
        if not (fitting := [size for size in self._sizes if size > count]):
            fitting = [1 << (count - 1).bit_length() if self._sizes else count]
            self._sizes += fitting
        rows = np.arange(min(fitting)) % count
        return jax.tree.map(lambda array: array[rows], inputs)


def _rows(array: np.ndarray | None, count: int) -> "np.ndarray | list[None]":
    return [None] * count if array is None else array


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _decide(
    spec: EnvSpec,
    structure: PyTree,
    deterministic: bool,
    leaves: list[Array],
    key: Array,
    sensors: list[Array],
    mask: Array | None,
    memories: tuple[Array | None, Array | None],
) -> tuple[Array | None, ...]:
    """The continuous and discrete actions, the raw draws, their log-probabilities, the entropy, and both memories."""
    (actor, critic), obs = jax.tree.unflatten(structure, leaves), spaces.join(spec.observation_space, sensors)
    raw = log_prob = entropy = None
    with forms.for_training("float32"):
        noise = None if deterministic else actor.draw_noise(keys.wrap(key), (len(sensors[0]),))
        action, sample, memory = actor.explore(obs, mask, memories[0], noise)
        if isinstance(actor, Policy):
            distribution, _ = actor.distribution(obs, mask, memories[0])  # XLA computes the network only once.
            raw, log_prob = sample.continuous, distribution.log_prob_columns(sample)
            entropy = distribution.entropy(average_continuous=True)
        critic_memory = None if critic is None else critic(obs, memories[1])
    continuous, discrete = encoding.encode_action(spec.action_space, action, None)
    return continuous, discrete.astype(jnp.int32), raw, log_prob, entropy, memory, critic_memory
