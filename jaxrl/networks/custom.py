"""A user's own body: a Linen module, or an NNX one behind a Linen interface."""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import flax
import flax.linen as nn
import jax
import numpy as np
from jax import Array

from jaxrl._base import Observation, UsageError, keys, records


class _NNXSource:
    """An NNX module as it was when it was given, and the function that makes a new one if there is such.

    Two are equal if their structure and values are, so that an agent that is built again finds its compiled step.
    """

    def __init__(self, module: Any, factory: Callable[..., Any] | None) -> None:
        from flax import nnx

        self.factory, self.name = factory, type(module).__qualname__
        self.graph, *states = nnx.split(module, nnx.Param, ...)
        self.params, self.constants = jax.tree.map(lambda leaf: leaf.copy(), states)
        values = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(keys.unwrap_all(states)))
        self._digest = hashlib.sha256(b"".join(values)).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NNXSource) and all(
            getattr(self, name) == getattr(other, name) for name in ("_digest", "graph", "factory")
        )

    def __hash__(self) -> int:
        return hash(self._digest)


class NNXBody(nn.Module):
    """Its parameters are the module's `nnx.Param`s, under names such as `layers.0.kernel`. The rest stays constant."""

    source: _NNXSource

    @property
    def stored_name(self) -> str:
        return self.source.name

    @nn.compact
    def __call__(self, obs: Observation) -> Array:
        from flax import nnx

        source, first = self.source, self.source.params
        if source.factory is not None and self.is_initializing():
            first = nnx.state(source.factory(rngs=nnx.Rngs(self.make_rng("params"))), nnx.Param)
        params = jax.tree.map_with_path(lambda path, leaf: self.param(_name(path), lambda _: leaf), first)
        module = nnx.merge(source.graph, params, source.constants, copy=True)
        before = dict(jax.tree.leaves_with_path(nnx.state(module)))
        output = module(obs)
        for path, leaf in jax.tree.leaves_with_path(nnx.state(module)):
            if before.get(path, leaf) is not leaf:
                raise UsageError(
                    f"{source.name} changes {_name(path)} when it is called, as dropout and batch norm do, but a body "
                    "must be a pure function of its input; remove that layer, or call the module's eval() first."
                )
        return output

    def __repr__(self) -> str:
        return f"{self.source.name}()"


class StandIn(nn.Module):
    """A placeholder for a user's body in a model that was read from a file. `stored` describes it as JSON."""

    stored: str

    def replaced_by(self, body: nn.Module) -> nn.Module:
        """`body`, once its name and its plain settings are known to be the stored ones."""
        for difference in records.differences(json.loads(self.stored), records.encode(body, {}, ""), "body"):
            raise UsageError(f"its {difference}; give the module that it was exported with")
        return body

    @property
    def stored_name(self) -> str:
        return str(json.loads(self.stored)["name"])[:80]


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def as_linen(body: Any) -> nn.Module | None:
    """A Linen module, an NNX module or a function from `nnx.Rngs` to one, as a Linen module. None for all else."""
    if isinstance(body, nn.Module):
        return body
    if (nnx := sys.modules.get("flax.nnx")) is None:  # Whoever has an NNX module has imported it.
        return None
    if isinstance(body, nnx.Module):
        return NNXBody(_NNXSource(body, None))
    maker = body.__init__ if inspect.isclass(body) else body  # NNX's metaclass hides a class's own signature.
    try:
        inspect.signature(maker).bind(*[None] * inspect.isclass(body), rngs=None)
    except (TypeError, ValueError):
        return None
    made = body(rngs=nnx.Rngs(0))
    return NNXBody(_NNXSource(made, body)) if isinstance(made, nnx.Module) else None


def name_of(module: nn.Module) -> str:
    return module.stored_name if isinstance(module, NNXBody | StandIn) else type(module).__name__


def call(module: nn.Module, obs: Observation, rows: int) -> Array:
    """The embedding [rows, E] that a user's `module` gives for `obs` [rows, ...]."""
    name = name_of(module)
    try:
        output = module.copy(name="custom")(obs)
    except (flax.errors.InvalidRngError, ValueError) as error:
        if isinstance(error, ValueError) and "deterministic" not in str(error):
            raise
        raise UsageError(
            f"{name} draws random numbers, as dropout does, so learning would not see the policy that acted; remove "
            "that layer, or give it deterministic=True."
        ) from error
    if not isinstance(output, Array) or (rows > 1 and output.shape[:1] != (rows,)):
        found = f"shape {np.shape(output)}" if isinstance(output, Array) else f"a {type(output).__name__}"
        raise UsageError(f"{name} returns {found} for a batch of {rows}; return one array [batch, features].")
    return output
