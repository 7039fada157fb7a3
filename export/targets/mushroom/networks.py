"""Reading an MLP out of a pickled module, whose classes are known only by name."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import UsageError
from jaxrl.networks.spec import LAYER_NORM_EPSILON, USUAL_ACTIVATIONS
from jaxrl.normalizer import Normalizer

from ... import description, layers, weights
from ...formats import archive
from ...formats.pickles import Array, Stub
from ...weights import StateDict

_ACTIVATIONS = {kind.__name__: name for name, kind in layers.ACTIVATIONS.items() if name in USUAL_ACTIVATIONS}
_SETTINGS = {"negative_slope": 0.01, "alpha": 1.0, "approximate": "none"}
_CONTAINERS = ("Sequential", "ModuleList")
_NO_OPS = ("Identity", "Dropout", "Flatten")


class Mlp(NamedTuple):
    """A network that was read from a file, with the keys that `writing` would give it.

    Attributes:
        sizes: the widths of its input, its hidden layers and its output.
        activations: the activations that it has as submodules.
        in_sequence: whether it is a Sequential. For any other class, the file does not say what `forward` does.
    """

    state: StateDict
    sizes: list[int]
    layer_norm: bool
    activations: set[str]
    in_sequence: bool
    normalizer: Normalizer | None


class _Layer(NamedTuple):
    path: str
    kind: str
    state: dict[str, Any]

    def array(self, name: str) -> np.ndarray:
        found = (self.state["_parameters"] | self.state["_buffers"]).get(name)
        if not isinstance(found, Array):
            raise UsageError(f"the key '{self.path}.{name}' is missing")
        return found.values


def read(module: object, name: str) -> Mlp:
    """Read an MLP. A user's own class is assumed to run its linear layers in the order in which it created them."""
    if not isinstance(module, Stub):
        raise UsageError(f"its {name} has no network")
    found = []
    for layer in _walk(module, name, 0):
        found.append(layer)
        description.check_limits({"layers": len(found)})
    in_sequence = _kind(module) == "Sequential" and all(x.kind == "Sequential" for x in found if x.state["_modules"])
    # The file says where the activations come only if they are in a Sequential.
    sequences = {layer.path for layer in found if layer.kind == "Sequential"}
    ordered = in_sequence or any(x.kind in _ACTIVATIONS and x.path.rpartition(".")[0] in sequences for x in found)
    found = [layer for layer in found if not layer.state["_modules"] and layer.kind not in (*_NO_OPS, *_CONTAINERS)]
    normalizer = _normalizer(found) if in_sequence else None
    for layer in found:
        _check_layer(layer)
    activations = {_ACTIVATIONS[layer.kind] for layer in found if layer.kind in _ACTIVATIONS}
    linear, norms = ([layer for layer in found if layer.kind == kind] for kind in ("Linear", "LayerNorm"))
    if 4 * sum(layer.array("weight").size for layer in linear) > archive.MAX_BYTES:  # Layers can share one tensor.
        raise UsageError(f"its {name} has weights of more than {archive.MAX_BYTES:,} bytes, which is the limit")

    # Layer norms follow all hidden layers but the last, and "" stands for an activation.
    hidden = len(linear) - 1
    wanted = [kind for k in range(hidden) for kind in ("Linear", *["LayerNorm"] * (k < hidden - 1 and bool(norms)), "")]
    wanted.append("Linear")
    kinds = ["" if layer.kind in _ACTIVATIONS else layer.kind for layer in found]
    if [kind for kind in kinds if kind or ordered] != [kind for kind in wanted if kind or ordered]:
        raise UsageError(
            f"its {name} has the layers {', '.join(x.kind for x in found)[:200]}, which a jaxrl.Network cannot express"
        )

    state: StateDict = {}
    sizes: list[int] = []
    places = (place for place, kind in enumerate(wanted) if kind)
    for place, layer in zip(places, (x for x in found if x.kind not in _ACTIVATIONS), strict=True):
        key, weight = f"{layer.path}.weight", layer.array("weight")
        if layer.kind == "Linear":
            outputs, inputs = weights.shape_of({key: weight}, key, 2)
            if sizes and inputs != sizes[-1]:
                raise UsageError(f"{key!r} has shape {weight.shape}, but the layer before it gives {sizes[-1]} numbers")
            sizes += [outputs] if sizes else [inputs, outputs]
        unbiased = layer.state["_parameters"].get("bias", True) is None
        bias = np.zeros(len(weight), np.float32) if unbiased else layer.array("bias")
        state |= weights.prefixed(f"network.{place}", {"weight": weight, "bias": bias})
    return Mlp(state, sizes, bool(norms), activations, in_sequence, normalizer)


def _kind(module: Stub) -> str:
    """Return the short name of a stock layer's class, or the full name of any other class."""
    return module.name.rpartition(".")[2] if module.name.startswith("torch.nn.modules.") else module.name


def _walk(module: Stub, path: str, depth: int) -> Iterator[_Layer]:
    if depth > archive.MAX_DEPTH:
        raise UsageError(f"it is nested more than {archive.MAX_DEPTH} deep")
    state = module.state
    if state["_modules"] and (own := [*state["_parameters"], *state["_buffers"]]):
        raise UsageError(f"'{path}.{own[0]}' belongs to no layer, so the file does not say what it is for")
    if any(state.get(hooks) for hooks in ("_forward_hooks", "_forward_pre_hooks")):
        raise UsageError(f"{path!r} has hooks, and loading never runs code")
    yield _Layer(path, _kind(module), state)
    for name, child in state["_modules"].items():
        if child is not None:
            yield from _walk(child, f"{path}.{name}", depth + 1)


def _check_layer(layer: _Layer) -> None:
    if layer.kind not in ("Linear", "LayerNorm", *_ACTIVATIONS):
        raise UsageError(f"{layer.path!r} is a {layer.kind}, and only MLPs can be read")
    for name, value in (_SETTINGS | {"eps": LAYER_NORM_EPSILON}).items():
        if layer.state.get(name, value) != value:
            raise UsageError(f"{layer.path!r} has {name}={layer.state[name]!r}, and jaxrl.Network has {value!r}")


def _normalizer(found: list[_Layer]) -> Normalizer | None:
    """If `found` starts with the layers that `writing` uses for a normaliser, remove them and return the normaliser."""
    pair = [x for x in found[:2] if x.kind == "BatchNorm1d" and not (x.state["affine"] or x.state["training"])]
    if len(pair) < 2:
        return None
    center, spread = pair
    if (center.array("running_var") + center.state["eps"] != 1).any() or spread.array("running_mean").any():
        return None
    del found[:2]
    clip = math.inf
    if found and found[0].kind == "Hardtanh" and found[0].state["min_val"] == -found[0].state["max_val"]:
        clip = found.pop(0).state["max_val"]
    mean, variance = center.array("running_mean"), spread.array("running_var")
    return weights.normalizer(mean, variance, int(center.array("num_batches_tracked")), spread.state["eps"], clip)
