"""The C++ example, built with its own Makefile against the installed libtorch."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces as gym

import export
from tests.support.exports import assert_close, make_policy, observe

pytestmark = pytest.mark.heavy


def test_the_cpp_example_acts_as_jax_does(tmp_path):
    for name in ("act.cpp", "Makefile"):
        shutil.copy(Path(__file__).parents[2] / "examples" / "cpp" / name, tmp_path)
    subprocess.run(["make", f"PYTHON={sys.executable}"], cwd=tmp_path, check=True)

    def run(lines):
        command = [tmp_path / "act", tmp_path / "policy.pt"]
        return subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)

    for policy in (make_policy(action=gym.MultiDiscrete([3, 4])), make_policy(clip=5.0, memory_size=8)):
        export.save(policy, tmp_path / "policy.pt")
        episode, memory, expected = observe(policy, batch=10), None, []
        for obs in episode:
            action, memory = policy.act(obs[None], memory=memory)
            expected.append(action[0])
        lines = [" ".join(map(str, obs)) for obs in episode]
        assert_close(np.loadtxt(run([*lines, "", *lines]).stdout.splitlines()), np.array(expected * 2))

    for line, message in [("1 2 3", "the space needs a batch of [5]"), ("1 2 x", "Not a line of numbers")]:
        result = run([line])
        assert result.returncode == 1
        assert message in result.stderr
