import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy
NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))


def execute(notebook, folder):
    import nbclient

    # Sockets as files, so that the kernel listens on no port.
    client = nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(folder)}})
    manager = client.create_kernel_manager()
    manager.transport, manager.ip = "ipc", str(folder / "kernel")
    client.execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_a_small_budget_and_draws_without_a_warning(path, tmp_path_factory):
    import nbformat

    notebook = nbformat.read(path, 4)
    (budget,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    budget.source += "\nSTEPS, SEEDS = 2_000, range(2)"
    outputs = execute(notebook, tmp_path_factory.mktemp("nb"))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    # Stable-Baselines3 imports the old Gym, which the tests of PyTorchRL need, and Gym prints a notice.
    printed = [output.text for output in outputs if output.get("name") == "stderr"]
    assert not [text for text in printed if not re.fullmatch(r"Gym has been unmaintained(.*\n){1,4}", text)]


def test_an_interrupted_cell_keeps_its_run_and_its_live_curve(tmp_path_factory):
    import nbformat

    code = """
import os, signal, jaxrl
agent = jaxrl.ppo.standard("CartPole-v1", network=jaxrl.Network(hidden=(8,)))
interrupt = lambda metrics: metrics["steps"] == 1024 and os.kill(os.getpid(), signal.SIGINT)
run = jaxrl.train(agent, 10**9, log_every=512, callback=interrupt)
"""
    cells = map(nbformat.v4.new_code_cell, [code, "run.steps"])
    outputs = execute(nbformat.v4.new_notebook(cells=list(cells)), tmp_path_factory.mktemp("nb"))
    assert "image/png" in outputs[0].data
    assert 1024 <= int(outputs[-1].data["text/plain"]) <= 2048
