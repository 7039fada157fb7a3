"""Every kind of file is written as an ordinary write would, and in one step."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

import export
import jaxrl
from jaxrl._base import files
from tests.support.agents import cartpole
from tests.support.command import refusal

NOBODY = 65534
OF_A_RUN = ["checkpoint.safetensors", "metrics.csv", "settings.json"]
KINDS = ["policy.pt", "policy.pth", "policy.onnx", "policy.msh", "curve.png", *OF_A_RUN]
KINDS += [pytest.param(name, marks=pytest.mark.heavy) for name in ("policy.pt2", "clip.gif", "clip.mp4")]


@pytest.fixture(scope="module")
def run():
    return jaxrl.train(cartpole(), 32, progress=False)


def write(run, path):
    if path.name in OF_A_RUN:
        run.save(path.parent, overwrite=True)
    elif path.suffix == ".png":
        run.plot("entropy", out=path)
    elif path.stem == "clip":
        jaxrl.evaluate(run.policy, "CartPole-v1", 1, video=path)
    else:
        export.save(run.policy, path, "mushroom" if path.suffix == ".msh" else "torch")


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture(autouse=True)
def _with_a_known_umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.fixture
def open_folder():
    """One that any user can reach, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@contextlib.contextmanager
def as_an_ordinary_user():
    """Root may write to any file."""
    before = os.geteuid()
    os.seteuid(before or NOBODY)
    try:
        yield
    finally:
        os.seteuid(before)


@pytest.mark.parametrize("name", KINDS)
def test_a_write_follows_the_umask_then_a_link_and_keeps_a_private_files_mode(run, name, tmp_path):
    real, link = tmp_path / "first" / name, tmp_path / "second" / name
    write(run, real)
    assert mode(real) == 0o640
    size, real = real.stat().st_size, real.rename(tmp_path / "stored")
    real.write_bytes(b"old")
    real.chmod(0o600)
    link.parent.mkdir()
    link.symlink_to("../stored")
    with real.open("rb") as reader:
        write(run, link)
        assert reader.read() == b"old"
    assert link.is_symlink() and mode(real) == 0o600 and real.stat().st_size == pytest.approx(size, rel=0.05)
    assert not list(tmp_path.rglob(f"{files.PARTIAL_PREFIX}*"))


@pytest.mark.parametrize("name", ["policy.pth", "curve.png", *OF_A_RUN])
def test_a_read_only_file_is_refused_and_stays(run, name, open_folder):
    write(run, path := open_folder / name)
    for file in open_folder.iterdir():
        file.chmod(0o444 if file == path else 0o666)
    before = {file: file.stat().st_ino for file in open_folder.glob("[!.]*")}
    with as_an_ordinary_user(), pytest.raises(jaxrl.UsageError, match=f"Cannot write .*{name} .Permission denied"):
        write(run, path)
    assert {file: file.stat().st_ino for file in open_folder.glob("[!.]*")} == before


def test_the_command_refuses_a_read_only_export_before_it_trains(open_folder):
    (path := open_folder / "policy.pt").touch(0o444)
    command = ["train", "CartPole-v1", "--out", open_folder / "run", "--export"]
    refusal(*command, open_folder)  # With all that it imports on the way.
    with as_an_ordinary_user():
        assert "policy.pt (Permission denied)" in refusal(*command, path)
    assert list(open_folder.iterdir()) == [path]


def test_a_link_does_not_lead_an_export_onto_the_run_itself(run, tmp_path):
    run.save(tmp_path / "run")
    (tmp_path / "policy.pt").symlink_to(tmp_path / "run" / "checkpoint.safetensors")
    assert "is a file of the run" in refusal("export", tmp_path / "run", tmp_path / "policy.pt")


def test_the_checkpoint_before_a_linked_one_is_kept(run, tmp_path):
    run.save(tmp_path)
    link = tmp_path / "checkpoint.safetensors"
    link.symlink_to(real := link.rename(tmp_path / "elsewhere"))
    run.save(tmp_path, overwrite=True)
    real.write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="Using the checkpoint before it"):
        assert jaxrl.load(tmp_path).steps == 32


def test_what_replaces_a_private_file_is_never_open_to_others_and_a_failure_leaves_the_old_one(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    with pytest.raises(KeyError), files.atomic_path(path) as temporary:
        temporary.write_text("secret")
        assert mode(temporary) == 0o600
        raise KeyError
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == ""


def test_a_replaced_file_keeps_its_owner_and_its_wide_mode_and_gets_a_new_time(tmp_path):
    (path := tmp_path / "file").touch()
    owner = (os.getuid(), os.getgid()) if os.getuid() else (NOBODY, NOBODY)
    os.chown(path, *owner)
    path.chmod(0o775)
    os.utime(path, (1, 1))
    files.write_text(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (*owner, 0o775) and path.stat().st_mtime > 1


def test_a_link_to_no_file_yet_makes_it_and_one_to_itself_or_to_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, target in {"dangling": "new", "loop": "loop", "piped": "pipe"}.items():
        (tmp_path / name).symlink_to(target)
    files.write_text(tmp_path / "dangling", "text")
    assert (tmp_path / "new").read_text() == "text"
    for name, words in {"loop": "symbolic links", "piped": "is not a regular file"}.items():
        with pytest.raises(jaxrl.UsageError, match=words):
            files.write_text(tmp_path / name, "text")
