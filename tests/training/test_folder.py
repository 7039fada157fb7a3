import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl.training import checkpoint as checkpoints
from tests.support.agents import Drift, assert_identical, cartpole, drifting, untimed

LATEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"
OFTEN = {"progress": False, "log_every": 32, "checkpoint_seconds": 0}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return jaxrl.train(cartpole(), 160, out=out, **OFTEN), out


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "copy")


def assert_resumes_to(folder, run):
    resumed = jaxrl.train(cartpole(), out=folder, resume=True, **OFTEN)
    assert_identical((resumed.state, untimed(resumed.metrics)), (run.state, untimed(run.metrics)))
    lines = (folder / "metrics.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["steps", "32", "64", "96", "128", "160"]
    assert {path.name for path in folder.iterdir()} <= {LATEST, PREVIOUS, "metrics.csv", "settings.json", ".lock"}


def test_a_damaged_checkpoint_is_noticed_and_the_one_before_it_is_used(original, folder):
    data = bytearray((folder / LATEST).read_bytes())
    data[-1] ^= 1
    (folder / LATEST).write_bytes(data)
    with pytest.warns(UserWarning, match="checksum does not match.*Using the checkpoint before it"):
        assert jaxrl.load(folder).steps == 128
    with pytest.warns(UserWarning, match="Using the checkpoint before it"):
        assert_resumes_to(folder, original[0])


def test_no_damage_gives_a_traceback_or_another_run(original, folder):
    (folder / PREVIOUS).unlink()
    data, random = (folder / LATEST).read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(data[:8], "little")
    for trial in range(300):
        damaged, at = bytearray(data), int(random.integers(header if trial % 2 else len(data)))
        if trial % 3:
            damaged[at] ^= 1 << random.integers(8)
        else:
            del damaged[at : at + 7 if trial % 9 else None]
        (folder / LATEST).write_bytes(damaged)
        try:
            assert_identical(jaxrl.load(folder).state, original[0].state)
        except jaxrl.UsageError as error:
            assert LATEST in str(error)


def edits(node, path=()):
    """The path of every value in the JSON data `node`."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield (*path, key)
        yield from edits(child, (*path, key))


def test_a_description_that_was_edited_and_sealed_again_gives_a_run_or_one_line(folder):
    stored, random = checkpoints.read(folder / LATEST), np.random.default_rng(0)
    paths = [path for path in edits(stored.description) if path[0] not in ("policy", "versions")]
    strangers = [None, -1, 10**30, "os:system", [], {"type": "os.system"}, {"type": "array", "path": "state/key"}]
    refused = 0
    for _ in range(60):
        description = node = json.loads(json.dumps(stored.description))
        *parents, last = paths[random.integers(len(paths))]
        for key in parents:
            node = node[key]
        node[last] = strangers[random.integers(len(strangers))]
        checkpoints.write(folder / LATEST, stored._replace(description=description))
        try:
            assert jaxrl.load(folder).steps == 160
        except jaxrl.UsageError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 40


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["settings"].update(num_envs=2**30), "state/collector"),
        (
            lambda d: d.update(sweep={"type": "grid", "seeds": [0], "horizon": 1, "lists": [["a", [1] * 99]] * 9}),
            "size",
        ),
        (lambda d: d.update(versions={"note": "x" * 2**22}), "the limit is 4,194,304"),
        (lambda d: d["settings"].update(gamma=json.loads("[" * 700 + "]" * 700)), "Recursion"),
    ],
)
def test_sizes_that_a_checkpoint_only_declares_are_refused(folder, change, words, monkeypatch):
    stored = checkpoints.read(folder / LATEST)
    change(stored.description)
    with monkeypatch.context() as another_writer:
        another_writer.setattr(checkpoints, "MOST_DESCRIPTION_BYTES", 2**30)
        checkpoints.write(folder / LATEST, stored)
    with pytest.raises(jaxrl.UsageError, match=words):
        jaxrl.load(folder)


@pytest.mark.parametrize("read", [jaxrl.load, jaxrl.plot])
@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("metrics/steps", (10**12, 0)),
        ("state/key", (10**12, 0)),
        ("metrics/entropy", (4,)),
        ("metrics/episode_return", None),
        ("state/fault/name", None),
    ],
)
def test_an_array_that_is_missing_or_only_declares_its_size_is_refused(folder, read, key, shape):
    stored = checkpoints.read(folder / LATEST)
    old = stored.arrays.pop(key)
    if shape is not None:
        stored.arrays[key] = np.zeros(shape, old.dtype)
    checkpoints.write(folder / LATEST, stored)
    with pytest.raises(jaxrl.UsageError, match="not a run as jaxrl writes it"):
        read(folder)


def test_what_could_never_be_loaded_is_not_saved(original, tmp_path, monkeypatch):
    run = original[0]
    with pytest.raises(jaxrl.UsageError, match="pass the agent that the state came from"):
        jaxrl.Run(run.agent.replace(num_envs=4), run.state).save(tmp_path)
    monkeypatch.setattr(checkpoints, "MOST_DESCRIPTION_BYTES", 1000)
    with pytest.raises(jaxrl.UsageError, match="a checkpoint holds 1,000"):
        run.save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_a_wrong_agent_is_not_blamed_on_the_checkpoint(original):
    with pytest.raises(jaxrl.UsageError, match="'ppo' is not an agent"):
        jaxrl.load(original[1], "ppo")


def test_a_checkpoint_follows_the_umask_also_in_a_folder_that_is_open_to_all(original, tmp_path):
    tmp_path.chmod(0o777)
    before = os.umask(0o027)
    try:
        original[0].save(tmp_path)
    finally:
        os.umask(before)
    assert (tmp_path / LATEST).stat().st_mode & 0o777 == 0o640


@pytest.mark.heavy
def test_a_sweep_over_objects_of_your_own_gives_its_metrics_and_policies(tmp_path):
    runs = jaxrl.sweep(drifting(), 16, out=tmp_path, progress=False, env=[Drift(), Drift(at=2.0, in_reward=5.0)])
    loaded = jaxrl.load(tmp_path)
    assert loaded.settings == [{"env": "env[0]", "seed": 0}, {"env": "env[1]", "seed": 0}]
    assert_identical((loaded.metrics, loaded[1].policy.params), (runs.metrics, runs[1].policy.params))


def test_a_later_format_asks_for_an_upgrade(folder):
    safetensors.numpy.save_file({}, folder / LATEST, {"jaxrl_format": "2"})
    with pytest.raises(jaxrl.UsageError, match="format version 2.*upgrade"):
        jaxrl.load(folder)


@pytest.mark.parametrize("failing", ["checkpoint", "metrics"])
def test_a_full_disk_leaves_a_run_that_resumes(original, tmp_path, monkeypatch, failing):
    def fill_the_disk(metrics):
        def write_half(path, *_, **__):
            with open(path, "ab") as file:
                file.write(b"12")
            raise OSError(errno.ENOSPC, "No space left on device")

        if metrics["steps"] == 64:
            monkeypatch.setattr(*((checkpoints, "write") if failing == "checkpoint" else (Path, "open")), write_half)

    with pytest.raises(OSError, match="No space left"):
        jaxrl.train(cartpole(), 160, out=tmp_path, callback=fill_the_disk, **OFTEN)
    monkeypatch.undo()
    assert jaxrl.load(tmp_path).steps == 64
    assert_resumes_to(tmp_path, original[0])


@pytest.mark.heavy
def test_a_kill_in_the_middle_of_a_write_leaves_nothing_behind_after_a_resume(original, folder):
    """The system kills a process whose file outgrows its limit."""
    code = (
        "import resource, signal, sys; from jaxrl.training.folder import Folder; "
        "folder = Folder(sys.argv[1]); stored = folder.read(); signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)); "
        "folder.write(stored, None)"
    )
    assert subprocess.run([sys.executable, "-B", "-c", code, folder]).returncode == -signal.SIGXFSZ
    assert_resumes_to(folder, original[0])


@pytest.mark.heavy
def test_a_write_that_the_system_refuses_is_an_os_error(folder):
    code = (
        "import resource, sys, jaxrl; run = jaxrl.load(sys.argv[1]); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)); run.save(sys.argv[1], overwrite=True)"
    )
    names = {path.name for path in folder.iterdir()}
    result = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert "OSError: Cannot write a checkpoint" in result.stderr
    assert {path.name for path in folder.iterdir()} == names
    assert jaxrl.load(folder).steps == 160


def test_two_writers_cannot_share_a_run(original, tmp_path):
    refusals = []

    def intrude(_):
        with pytest.raises(jaxrl.UsageError, match="Another process is writing") as caught:
            jaxrl.train(cartpole(), 160, out=tmp_path, resume=True)
        refusals.append(caught)

    jaxrl.train(cartpole(), 32, out=tmp_path, callback=intrude, progress=False)
    assert len(refusals) == 1
