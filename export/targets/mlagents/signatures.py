"""The inputs and outputs of the ONNX files. Unity finds every tensor by its name."""

from jaxrl.networks import Model

from ...description import Signature, TensorSpec
from . import keys, legacy_keys

OPSET = 9


def current(model: Model) -> Signature:
    """The current release's, in the order of its actor's `forward`."""
    size, branches, memory = model.continuous_size, len(model.branches), model.network.memory_size
    inputs = [TensorSpec.batch(f"obs_{index}", *shape) for index, shape in enumerate(keys.observation_shapes(model))]
    outputs = [_constant("version_number"), _constant("memory_size")]
    if size:
        outputs += [TensorSpec.batch("continuous_actions", size), _constant("continuous_action_output_shape")]
        outputs.append(TensorSpec.batch("deterministic_continuous_actions", size))
    if branches:
        choices = TensorSpec.batch("discrete_actions", branches, dtype="int64")
        outputs += [choices, TensorSpec("discrete_action_output_shape", "float32", (1, branches))]
        outputs.append(choices._replace(name="deterministic_discrete_actions"))
    if memory:
        outputs.append(TensorSpec.batch("recurrent_out", 1, memory))
    return inputs + _masks_and_memory(model, "recurrent_in"), outputs


def legacy(model: Model) -> Signature:
    """Release 0.22's, for a `legacy_keys.joined` model. A continuous action declares [B, C] and is [B, C, 1]."""
    shapes = keys.observation_shapes(model)
    inputs = [TensorSpec.batch("vector_observation", *shape) for shape in shapes if len(shape) == 1]
    inputs += [TensorSpec.batch(f"visual_observation_{k}", *shape) for k, shape in enumerate(shapes[len(inputs) :])]
    action = TensorSpec.batch("action", model.continuous_size + sum(model.branches))
    return inputs + _masks_and_memory(model, "memories"), [action, *map(_constant, legacy_keys.output_constants(model))]


def in_pytorch(spec: TensorSpec) -> TensorSpec:
    """`spec` as the module has it: a memory has its batch axis second, and a legacy image has its channels last."""
    if spec.name.startswith("visual"):
        return spec._replace(shape=("batch", *spec.shape[2:], spec.shape[1]))
    return spec._replace(shape=(1, "batch", spec.shape[2])) if len(spec.shape) == 3 else spec


def _constant(name: str) -> TensorSpec:
    return TensorSpec(name, "float32", (1,))


def _masks_and_memory(model: Model, memory_name: str) -> list[TensorSpec]:
    shapes = {"action_masks": [sum(model.branches)], memory_name: [1, model.network.memory_size]}
    return [TensorSpec.batch(name, *shape) for name, shape in shapes.items() if shape[-1]]
