"""Reading a checkpoint of any target into a policy."""

import dataclasses
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

from jaxrl._base import UsageError, checks
from jaxrl.networks import Model
from jaxrl.policies import AnyPolicy

from . import description, folding, locking, weights
from .description import Description
from .formats import archive, checkpoint, msh, orbax, pickles, sb3_zip
from .formats.checkpoint import Contents
from .targets.brax import files as brax_files
from .targets.brax import reading as brax
from .targets.registry import TARGETS
from .targets.rsl_rl import deployed


@locking.one_at_a_time()
def load(path: Path, source: str | None, hints: dict[str, object]) -> AnyPolicy:
    checks.known_settings("export.load", hints, set(brax.HINTS).union(*(x.hints for x in TARGETS.values())))
    hints = {name: value for name, value in hints.items() if value is not None}
    try:
        with archive.blaming_the_file():
            policy = _read_path(path, source, hints)
    except UsageError as error:
        raise UsageError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    return folding.to_jax(policy)


def _read_path(path: Path, source: str | None, hints: dict[str, object]) -> AnyPolicy:
    folder = orbax.find(path)
    data = b"" if folder else archive.read_bytes(path)
    if folder is None and not brax_files.is_pickle(data):
        return read(data, source, hints)
    if source not in (None, "brax"):
        raise UsageError(f"it is a brax checkpoint, not source={source!r}; leave the source out")
    return brax.read(brax_files.from_folder(folder) if folder else brax_files.from_pickle(data), hints)


def read(data: bytes, source: str | None, hints: dict[str, object]) -> AnyPolicy:
    """Read the bytes of a file into a policy of NumPy arrays. Errors are clauses that call the file "it"."""
    with archive.blaming_the_file():
        contents, described = _open(data)
        name = _recognise(contents, described, source)
        target = TARGETS[name]
        if unused := [hint for hint in hints if hint not in target.hints]:
            raise UsageError(f"a {name} checkpoint takes no hint {unused[0]}; leave it out")
        if described is None:
            described = Description(name, target.infer(contents, hints), {})
        else:
            _check_hints(hints, described.details)
        return target.read(contents, described._replace(details=described.details | hints))


def _open(data: bytes) -> tuple[Contents, Description | None]:
    text: str | bytes | None
    file = archive.open_zip(data) if archive.is_zip(data) else None
    if file is None and data.startswith(pickle.PROTO):  # PyTorch's format from before 1.6.
        contents, text = checkpoint.read(data, pickled=data)
    elif file is not None and msh.is_msh(file):
        contents, text = msh.read(file)
    elif file is not None and sb3_zip.is_sb3(file):
        contents, text = sb3_zip.read(file)
    elif file is not None and archive.find(file, "constants.pkl"):
        return _open_torchscript(file)
    elif file is not None and archive.find(file, "data.pkl"):
        contents, text = checkpoint.read(data, pickled=pickles.main_pickle(file))
    else:
        raise UsageError(
            "it is not a checkpoint of PyTorch, Stable-Baselines3, MushroomRL or Brax, and .onnx and .pt2 files "
            "cannot be imported"
        )
    return contents, None if text is None else description.read(text)


def _open_torchscript(file: zipfile.ZipFile) -> tuple[Contents, Description | None]:
    """Read the tensors of our own TorchScript or of rsl_rl's, as if it were a checkpoint. Its code is not run."""
    entry = archive.find(file, f"extra/{description.FILE}")
    if entry is None:
        return deployed.contents(file), None
    if (described := description.read(file.read(entry))).target != "torch":
        raise UsageError("it is TorchScript, which is code and is never run here; load the checkpoint instead")
    seen: set[int] = set()

    def parameters(module: pickles.Stub, depth: int) -> weights.StateDict:
        if id(module) in seen:
            raise UsageError("it is damaged, as one of its modules appears twice")
        seen.add(id(module))
        state: weights.StateDict = {}
        for name, part in module.state.items():
            if isinstance(part, pickles.Stub) and depth < archive.MAX_DEPTH:
                state |= weights.prefixed(name, parameters(part, depth + 1))
            elif isinstance(part, pickles.Array) and not name.startswith("fixed_"):
                state[name] = part.values
        return state

    def actor_alone(model: Model) -> Model:
        return dataclasses.replace(model, streams=())

    contents = {"state_dict": parameters(pickles.load_torch(file), 0), "critic": {}}
    models = described.models
    models = actor_alone(models) if isinstance(models, Model) else {name: actor_alone(x) for name, x in models.items()}
    return contents, described._replace(models=models)


def _recognise(contents: Contents, described: Description | None, source: str | None) -> str:
    found = [name for name, target in TARGETS.items() if target.recognises(contents)]
    name = checks.choice("target", described.target, TARGETS) if described else next(iter(found), source)
    name = name if name in TARGETS else None
    if name is None:
        keys = ", ".join(repr(key)[:40] for key in list(contents)[:3]) or "none"
        raise UsageError(
            f"its keys ({keys}) are not those of any target's checkpoint; if it is the state_dict of your own module, "
            "load it into the module and use export.from_torch"
        )
    if source is not None and type(TARGETS.get(source)) is not type(TARGETS[name]):  # Versions share a reader.
        raise UsageError(f"it is a {name} checkpoint, not source={source!r}; leave the source out")
    return name


def _check_hints(hints: Mapping[str, object], stored: Mapping[str, object]) -> None:
    def comparable(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(comparable, value))
        return value.lower() if isinstance(value, str) else value

    for name, value in hints.items():
        if name in stored and comparable(value) != comparable(stored[name]):
            raise UsageError(f"it says that {name}={stored[name]!r}, not {value!r}; leave the hint out")
