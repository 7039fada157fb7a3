"""The speed benchmark's bookkeeping, with stand-ins for the libraries. Nothing here measures a speed."""

import json
import math
import subprocess
import sys
import time

import pytest

from benchmarks import gpu
from benchmarks.speed import environments, machine, processes, report, turns
from benchmarks.speed.processes import Contender, beside
from benchmarks.speed.workloads import Work

WORK = Work(updates=10)
CPU = {"cores": 2, "processor": "Abacus", "python": "3.11", "jax": "0.10", "peak_flops": 1e11, "backend": "cpu"}
# It claims `pace` seconds for an update, and 7 more whenever the length is new.
STAND_IN = """
import json, sys, time
settings, lengths = json.loads(sys.argv[1]), set()
print(json.dumps({"version": "1.0", "backend": settings.get("backend", "gpu")}), flush=True)
for line in sys.stdin:
    task, arguments = json.loads(line)
    exec(settings.get("fault", ""))
    if task == "solve":
        seconds = min(settings["pace"], arguments["most_seconds"])
        result = {"seconds": seconds, "steps": 50_000 if seconds == settings["pace"] else None}
    else:
        result = {"seconds": settings["pace"] * arguments["updates"] + 7 * (arguments["updates"] not in lengths)}
        lengths.add(arguments["updates"])
    print(json.dumps(result | {"host_megabytes": 500, "card_megabytes": 1234}), flush=True)
"""


@pytest.fixture
def libraries(monkeypatch):
    """The settings of each library's stand-in. One that is left out is not installed."""
    settings = {}
    monkeypatch.setattr(environments, "is_installed", settings.__contains__)
    command = [sys.executable, "-S", "-c", STAND_IN]
    monkeypatch.setattr(Contender, "command", lambda self: [*command, json.dumps(settings[self.library])])
    return settings


def test_short_calls_are_lengthened_alike_and_compiling_stays_out_of_them(libraries):
    libraries |= {"jaxrl": {"pace": 1 / 1024}, "Rejax": {"pace": 2 / 1024}, "SB3": {"pace": 1 / 8}}
    row = turns.throughput(beside(WORK, "Rejax", "SB3"), 3)
    for name, own in row.items():
        assert len(own["turns"]) == 3 and own["compile"] == pytest.approx(7)
        for turn in own["turns"]:
            assert 1 <= turn["seconds"] <= 5
            assert turn["steps_per_second"] == pytest.approx(512 / libraries[name]["pace"])
    assert row["jaxrl"]["turns"][0]["updates"] == row["Rejax"]["turns"][0]["updates"]


def test_a_peer_that_fails_takes_no_other_with_it(libraries):
    fault = "raise MemoryError('the card is full')"
    libraries |= {"jaxrl": {"pace": 0.2}, "SBX": {"fault": fault}, "Rejax": {"backend": "cpu"}, "SB3": {"pace": 0.4}}
    contenders = beside(WORK, "SBX", "RLtools", "Rejax", "SB3")
    for row in (turns.throughput(contenders, 3), turns.compile_time(contenders, 3)):
        assert {name: own.get("missing") or len(own["turns"]) for name, own in row.items()} == {
            "jaxrl": 3,
            "SBX": "MemoryError: the card is full",
            "RLtools": "RLtools is not installed",
            "Rejax": "its JAX runs on the cpu, not on the gpu",
            "SB3": 3,
        }


def test_a_worker_that_hangs_is_stopped_at_the_deadline(libraries):
    libraries |= {"jaxrl": {"fault": "time.sleep(3600)"}}
    assert turns.throughput(beside(WORK), 3, time.monotonic() + 0.5)["jaxrl"]["missing"] == processes.OUT_OF_TIME
    assert turns.compile_time(beside(WORK), 3, time.monotonic() + 0.5)["jaxrl"]["missing"] == processes.OUT_OF_TIME
    assert gpu.check_main_job(time.monotonic()) == (False, f"Training and export: {processes.OUT_OF_TIME}.")


def test_the_time_to_solve_is_set_against_the_fastest_peer(libraries):
    libraries |= {"jaxrl": {"pace": 4}, "Rejax": {"pace": 10}, "SBX": {"pace": 8}, "SB3": {"pace": 60}}
    row = turns.time_to_solve(beside(WORK, "Rejax", "SBX", "SB3"), 1)
    assert report.markdown({"machine": CPU, "rows": {"solve": {"solve": row}}}).splitlines()[-3:] == [
        "| solve | Rejax | 1 | 1 | 10.0 s | 0.40× | 50k |",
        "| solve | SBX | 1 | 1 | 8.0 s | 0.50×, the fastest peer | 50k |",
        "| solve | SB3 | 1 | 0 | over 12.0 s | under 0.33× |  |",
    ]


def test_a_ratio_is_the_median_of_the_turns_ratios_with_their_range():
    ours, theirs = ({"turns": [{"speed": speed} for speed in speeds]} for speeds in ([10, 40, 30], [10, 10, 20]))
    assert report.ratio(ours, theirs, "speed") == "1.50× (1.00 to 4.00)"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """An nvidia-smi that reports one card."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Model 9\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)


def test_the_cpu_of_a_machine_with_a_card_is_measured_only_on_request(driver, monkeypatch):
    with pytest.raises(SystemExit, match="has a GPU \\(Model 9\\), but JAX sees only the CPU.*JAX_PLATFORMS=cpu"):
        machine.refuse_an_unused_card("cpu")
    machine.refuse_an_unused_card("gpu")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    machine.refuse_an_unused_card("cpu")


@pytest.fixture
def run_gpu_command(tmp_path, monkeypatch):
    def run(found):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
        monkeypatch.setattr(machine, "describe", lambda _: found)
        monkeypatch.setattr(gpu, "check_main_job", lambda _: (True, "It scores 500."))
        monkeypatch.setattr(sys, "argv", ["gpu", "--out", str(tmp_path)])
        gpu.main()

    return run


def test_the_gpu_command_says_that_jax_sees_no_card(driver, run_gpu_command, tmp_path):
    with pytest.raises(SystemExit, match="JAX sees no GPU.*reports Model 9.*CUDA_VISIBLE_DEVICES='2,3'"):
        run_gpu_command(CPU)
    assert not (tmp_path / "gpu.md").exists()


def test_the_gpu_command_writes_the_cards_name_and_memory(libraries, run_gpu_command, tmp_path):
    libraries |= {"jaxrl": {"pace": 1 / 512}, "Rejax": {"pace": 1 / 256}}
    card = CPU | {"backend": "gpu", "devices": ["Model 9"]}
    run_gpu_command(card)
    page = (tmp_path / "gpu.md").read_text("utf-8")
    assert page.startswith("1 × Model 9") and "The check has passed" in page
    assert (
        "| small | Rejax | 3 | 131.1k (131.1 to 131.1) | 2.00× (2.00 to 2.00) | 1,000 updates, 3.9 s | 7.0 s |" in page
    )
    assert page.count("| 1,234 MB |") == 6 and "| compile | Rejax | 3 | 7.00 s" in page
    assert json.loads((tmp_path / "gpu.json").read_text("utf-8"))["format"] == 2
    libraries["Rejax"]["backend"] = "cpu"
    with pytest.raises(SystemExit, match="a figure is missing"):
        run_gpu_command(card)


def test_a_failed_install_leaves_the_peer_missing(tmp_path, monkeypatch, capsys):
    def refuse(command, **_):
        raise subprocess.CalledProcessError(1, command)

    monkeypatch.setattr(environments, "FOLDER", tmp_path)
    monkeypatch.setattr(subprocess, "run", refuse)
    environments.install("SBX")
    assert not environments.is_installed("SBX") and "goes on without it" in capsys.readouterr().err


@pytest.mark.heavy
def test_our_worker_trains_in_a_checkout_that_has_an_older_benchmark(tmp_path):
    (tmp_path / "jaxrl").symlink_to(environments.ROOT / "jaxrl")
    (tmp_path / "benchmarks" / "speed").mkdir(parents=True)
    (tmp_path / "benchmarks" / "speed" / "__init__.py").write_text("raise ImportError('an older benchmark')")
    contender = Contender("jaxrl", Work(rollout_length=8, activation="relu", updates=2), tmp_path)
    row = turns.in_new_processes(
        {"jaxrl": contender}, 1, lambda worker, *_: worker.ask("solve", seed=0, most_seconds=0)
    )
    assert "missing" not in row["jaxrl"], row
    assert row["jaxrl"]["turns"][0]["steps"] is None and math.isfinite(row["jaxrl"]["turns"][0]["host_megabytes"])
