"""Noting the first NaN or infinity inside compiled code, to raise it outside."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl._base import NonFiniteError, PyTree
from jaxrl.experience import Rollout
from jaxrl.experience.next_values import is_bad

NAME_BYTES = 64


class Fault(struct.PyTreeNode):
    """The first value that was not finite.

    Attributes:
        name: uint8 [64], the name of the value as text. It is all zeros until there is a fault.
        place: int32 [3], the update counted from 1, the step in its rollout and the env; −1 for the last two if the
            value arose in learning.
    """

    name: Array
    place: Array

    @classmethod
    def none(cls) -> "Fault":
        return cls(jnp.zeros(NAME_BYTES, jnp.uint8), jnp.zeros(3, jnp.int32))

    @property
    def found(self) -> Array:
        return self.name[..., 0] != 0

    def watch(self, update: Array, rollout: Rollout, results: Mapping[str, PyTree]) -> "Fault":
        """Record the first fault: in a checked `rollout`, earliest step first, and then in `results`, in order."""
        size, num_envs = rollout.valid.size, rollout.valid.shape[1]
        data = [
            ("observation", rollout.obs),
            ("action", rollout.action),
            ("observation", rollout.next_obs),
            ("reward", rollout.reward),
        ]
        # One vector with a place for everything that can go wrong, in the order in which it would have happened.
        in_rollout = jnp.stack([is_bad(tree, rollout.valid.shape) for _, tree in data], axis=-1).ravel()
        bad = jnp.concatenate([in_rollout, *(is_bad(tree, ())[None] for tree in results.values())])
        first = bad.argmax()
        row, later = first // len(data), first - len(in_rollout)
        names = np.array([name.encode() for name in [*(name for name, _ in data), *results]], f"S{NAME_BYTES}")
        culprit = jnp.where(later < 0, first % len(data), later + len(data))
        name = jnp.asarray(names.view(np.uint8).reshape(len(names), -1))[culprit]
        step_and_env = jnp.where(row < size, jnp.stack([row // num_envs, row % num_envs]), -1)
        place = jnp.append(update.astype(jnp.int32), step_and_env)
        is_new = ~self.found & bad[first]
        return Fault(jnp.where(is_new, name, self.name), jnp.where(is_new, place.astype(jnp.int32), self.place))

    def raise_if_found(self, advice: str = "") -> None:
        name = np.asarray(self.name).tobytes().rstrip(b"\0").decode(errors="replace")
        if name:
            update, step, env = np.asarray(self.place).tolist()
            where = f"env {env}, at step {step} of the rollout for update {update}" if env >= 0 else f"update {update}"
            raise NonFiniteError(f"Non-finite {name} (NaN or infinity) in {where}. {advice}".strip())
