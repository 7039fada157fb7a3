"""How long a 256 × 256 policy takes to export and verify, and how fast the export acts at batch 1.

    python benchmarks/export_speed.py

Each export runs in a fresh process with no compile cache, timed from after the imports. Latency is set against the
same network written directly in PyTorch, on one thread, in alternating blocks.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import onnxruntime  # noqa: F401
import torch
from gymnasium import spaces as gym
from torch import Tensor, nn

import export
import export.saving
from jaxrl import Network, Policy, spaces
from jaxrl.networks import Model
from jaxrl.policies.policy import create_normalizers

OBSERVED, ACTIONS, WIDTH = 17, 6, 256
EXPORTS = [("torch", name) for name in ("torchscript", "pt2", "onnx", "checkpoint")] + [("mlagents", "onnx")]


def make_policy(discrete: bool, activation: str = "tanh") -> Policy:
    """A continuous policy has a normaliser. The weights are NumPy's, so that nothing has been compiled yet."""
    observed = spaces.Box((OBSERVED,))
    acted = spaces.from_gymnasium(gym.Discrete(ACTIONS) if discrete else gym.Box(-1, 1, (ACTIONS,)))
    model, random = Model(observed, acted, Network((WIDTH, WIDTH), activation)), np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    params = jax.tree.map(lambda leaf: random.normal(0, WIDTH**-0.5, leaf.shape).astype(np.float32), shapes)
    return Policy(model, params, (None,) if discrete else create_normalizers(observed))


class Direct(nn.Module):
    """The network as one would write it in PyTorch."""

    def __init__(self, discrete: bool) -> None:
        super().__init__()
        self.discrete = discrete
        self.register_buffer("mean", torch.zeros(OBSERVED))
        self.register_buffer("std", torch.ones(OBSERVED))
        self.layers = nn.Sequential(
            nn.Linear(OBSERVED, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, ACTIONS)
        )

    def forward(self, obs: Tensor) -> Tensor:
        if self.discrete:
            return self.layers(obs).argmax(-1)
        return self.layers(((obs - self.mean) / self.std).clamp(-10.0, 10.0)).clamp(-1.0, 1.0)


def time_export(target: str, format: str) -> None:
    policy = make_policy(discrete=False, activation="tanh" if target == "torch" else "swish")
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        report = export.save(policy, Path(folder, f"policy.{format}"), target, format)
        print(f"| {target} | {format} | {time.perf_counter() - start:.2f} | {report.difference:.1e} |")


@torch.inference_mode()
def latencies(modules: list[Callable[[Tensor], Tensor]], blocks: int, calls: int = 100) -> list[float]:
    """Each module's median time for a call, in microseconds."""
    obs, times = torch.randn(1, OBSERVED), [[] for _ in modules]
    torch.testing.assert_close(*(module(obs) for module in modules))
    for _ in range(blocks + 1):
        for module, own in zip(modules, times, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                module(obs)
            own.append((time.perf_counter() - start) / calls * 1e6)
    return [statistics.median(own[1:]) for own in times]


def time_acting(discrete: bool, blocks: int) -> None:
    policy, direct = make_policy(discrete), Direct(discrete)
    eager = export.to_torch(policy)
    trained = [value for name, value in eager.named_parameters() if "log_std" not in name]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(trained).detach(), direct.parameters())
    for parameter in direct.parameters():
        parameter.data = parameter.data.clone()  # In memory of its own, aligned as usual.
    with tempfile.TemporaryDirectory() as folder:
        scripted = torch.jit.load(export.save(policy, Path(folder, "policy.pt")).path)
    for form, pair in [("eager", [eager, direct]), ("TorchScript", [scripted, torch.jit.script(direct)])]:
        ours, theirs = latencies(pair, blocks)
        actions = "discrete" if discrete else "continuous, normalised"
        print(f"| {actions} | {form} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=100, help="blocks of 100 calls for each latency")
    parser.add_argument("--only", choices=["export", "latency"])
    parser.add_argument("--one", nargs=2, metavar=("TARGET", "FORMAT"), help="time one export in this process")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", r".*torch\.jit")
    if arguments.one:
        return time_export(*arguments.one)
    if arguments.only != "latency":
        print("| Target | Format | Export and verify (s) | Largest difference |\n|---|---|---|---|", flush=True)
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        for pair in EXPORTS:
            subprocess.run([sys.executable, __file__, "--one", *pair], env=environment, check=True)
    if arguments.only != "export":
        torch.set_num_threads(1)
        print("\n| Actions | Form | Export (µs) | Direct PyTorch (µs) | Ratio |\n|---|---|---|---|---|")
        for discrete in (True, False):
            time_acting(discrete, arguments.blocks)


if __name__ == "__main__":
    main()
