"""`export.Function` beside jax2onnx: the networks that convert, the time to export an MLP, and its latency at batch 1.

    python -m venv .venv-jax2onnx
    .venv-jax2onnx/bin/pip install jax2onnx==0.17.1 jax==0.10.2 flax==0.12.8 onnxruntime
    .venv-jax2onnx/bin/pip install --no-deps brax
    python -m benchmarks.functions --jax2onnx .venv-jax2onnx/bin/python

A network counts as converted if its ONNX file runs at batch 1 and 7, within 1e-5 of JAX. Each export is timed in a
fresh process with no compile cache, from after the imports, and then again for an MLP of another width. Ours includes
verification. Latency is set against `torch.nn` layers, both as TorchScript, on one thread, in alternating blocks.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import onnxruntime

from tests.support import traced_networks

OBSERVED, ACTIONS = 17, 6

Save = Callable[..., None]
"""Takes the path, `apply`, the parameters and the examples."""


def ours(suffix: str) -> Save:
    import export.tracing.saving

    if suffix == ".pt2":  # PyTorch imports its exporter on first use.
        import torch._dynamo
        import torch.export.pt2_archive._package  # noqa: F401

    return lambda path, *arguments: export.save(export.Function(*arguments), path)


def theirs(suffix: str) -> Save:
    import jax2onnx

    def save(path: Path, apply: Callable[..., Any], params: Any, *examples: Any) -> None:
        leaves, tree = jax.tree.flatten(examples)
        shapes = [jax.ShapeDtypeStruct(("B", *x.shape[1:]), x.dtype) for x in leaves]
        model = jax2onnx.to_onnx(lambda *given: jax.tree.leaves(apply(params, *tree.unflatten(given))), shapes)
        path.write_bytes(model.SerializeToString())

    return save


def mlp(width: int, layer_norm: bool = False) -> tuple[Any, ...]:
    def body(x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.Dense(width)(x)
            x = nn.tanh(nn.LayerNorm(1e-5)(x) if layer_norm else x)
        return nn.Dense(ACTIONS)(x)

    module, example = traced_networks.Compact(body), traced_networks.floats(OBSERVED)
    return module.apply, traced_networks.drawn(jax.eval_shape(module.init, jax.random.key(0), example)), example


def count_networks(tool: str, save: Save, folder: Path) -> None:
    traced_networks.import_brax_alone()
    failed, options = [], onnxruntime.SessionOptions()
    options.log_severity_level = 4
    for name, make in traced_networks.NETWORKS.items():
        apply, params, *examples = make()
        batches = [jax.tree.map(lambda x: x[:1], examples), examples]
        expected = [jax.tree.leaves(jax.jit(functools.partial(apply, params))(*inputs)) for inputs in batches]
        try:
            save(folder / "f.onnx", apply, params, *examples)
            session = onnxruntime.InferenceSession(folder / "f.onnx", options)
            for inputs, outputs in zip(batches, expected, strict=True):
                feeds = dict(zip([port.name for port in session.get_inputs()], jax.tree.leaves(inputs), strict=True))
                for got, wanted in zip(session.run(None, feeds), outputs, strict=True):
                    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
        except Exception as error:
            failed.append(f"{name} ({type(error).__name__})")
    total = len(traced_networks.NETWORKS)
    print(f"| {tool} | {total - len(failed)} of {total} | {', '.join(failed)} |")


def time_export(tool: str, save: Save, path: Path) -> None:
    seconds = []
    for arguments in (mlp(256), mlp(128)):
        start = time.perf_counter()
        save(path, *arguments)
        seconds.append(time.perf_counter() - start)
    print(f"| {tool} | {path.suffix} | {seconds[0]:.2f} | {seconds[1]:.2f} |")


def time_acting(width: int, layer_norm: bool, blocks: int, folder: Path) -> None:
    import torch

    from benchmarks.export_speed import latencies

    torch.set_num_threads(1)
    apply, params, example = mlp(width, layer_norm)
    ours(".pt")(folder / "f.pt", apply, params, example)
    direct, own = torch.nn.Sequential(), params["params"]
    for k in range(3):
        kernel, bias = own[f"Dense_{k}"]["kernel"], own[f"Dense_{k}"]["bias"]
        direct.append(torch.nn.Linear(*kernel.shape))
        direct[-1].load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        if norm := own.get(f"LayerNorm_{k}"):
            direct.append(torch.nn.LayerNorm(width))
            direct[-1].load_state_dict({"weight": torch.tensor(norm["scale"]), "bias": torch.tensor(norm["bias"])})
        direct.extend([torch.nn.Tanh()] * (k < 2))
    traced, native = latencies([torch.jit.load(folder / "f.pt"), torch.jit.script(direct)], blocks)
    print(f"| {width} × {width}{', layer norm' * layer_norm} | {traced:.1f} | {native:.1f} | {traced / native:.2f} |")


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jax2onnx", metavar="PYTHON", help="an interpreter that has jax2onnx; without it, only ours")
    parser.add_argument("--only", choices=["networks", "export", "latency"])
    parser.add_argument("--blocks", type=int, default=100, help="blocks of 100 calls for each latency")
    parser.add_argument("--one", nargs=3, metavar=("TOOL", "TABLE", "SUFFIX"), help="print one row in this process")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", r".*torch\.jit")
    if arguments.one:
        tool, table, suffix = arguments.one
        save = (theirs if tool == "jax2onnx" else ours)(suffix)
        return (
            count_networks(tool, save, folder)
            if table == "networks"
            else time_export(tool, save, folder / f"f{suffix}")
        )

    tables = {
        "networks": ("| Tool | Converted | Failed |\n|---|---|---|", [".onnx"]),
        "export": ("| Tool | File | First export (s) | Second (s) |\n|---|---|---|---|", [".pt", ".pt2", ".onnx"]),
    }
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for table, (head, suffixes) in tables.items():
        if arguments.only in (None, table):
            print(f"\n{head}", flush=True)
            rows = [(sys.executable, "export", suffix) for suffix in suffixes]
            for python, tool, suffix in rows + [(arguments.jax2onnx, "jax2onnx", ".onnx")] * bool(arguments.jax2onnx):
                subprocess.run([python, "-m", __spec__.name, "--one", tool, table, suffix], env=environment, check=True)
    if arguments.only in (None, "latency"):
        print("\n| MLP | Traced (µs) | torch.nn (µs) | Ratio |\n|---|---|---|---|")
        for width, layer_norm in [(64, False), (256, False), (256, True)]:
            time_acting(width, layer_norm, arguments.blocks, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
