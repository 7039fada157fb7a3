"""What users install: a wheel or a git URL, in an empty environment outside the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import jaxrl

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
TRAIN = ["train", "CartPole-v1", "--steps", "100000", "--out", "run"]
IMPORT_ALL = """
import sys, export, jaxrl
[getattr(jaxrl, name) for name in jaxrl.__all__]
print(jaxrl.__file__, "torch" in sys.modules)
"""


def run(*command, cwd, status=0, **variables):
    # The tests' own settings for Python and JAX are none of a user's.
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "JAX_", "XLA_", "GIT_"))
    }
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=plain | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def build_wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def local_repository(folder):
    """The working tree's sources, as far as git takes them."""
    for name in ("jaxrl", "export"):
        shutil.copytree(ROOT / name, folder / name)
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, folder)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Add the sources"]):
        run(*git, *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


class Environment:
    """An empty virtual environment with `requirements` installed, and a folder to work in."""

    def __init__(self, folder, *requirements):
        venv.create(folder / "venv", symlinks=True)
        self.python, self.work = folder / "venv" / "bin" / "python", folder / "mes travaux é"
        self.work.mkdir()
        run(*PIP, "--python", self.python, "install", "--no-compile", *requirements, cwd=folder)
        (self.packages,) = (folder / "venv" / "lib").glob("python*/site-packages")

    def jaxrl(self, *arguments, **options):
        cache = str(self.work.parents[1] / "cache")
        return run(self.python.with_name("jaxrl"), *arguments, cwd=self.work, XDG_CACHE_HOME=cache, **options)

    def check_import(self):
        done = run(self.python, "-W", "error", "-c", IMPORT_ALL, cwd=self.work)
        assert (done.stdout, done.stderr) == (f"{self.packages / 'jaxrl' / '__init__.py'} False\n", "")
        assert self.jaxrl("--version").stdout == f"jaxrl {jaxrl.__version__}\n"

    def score(self, file):
        out = run(self.python, ROOT / "examples" / "score.py", file, "CartPole-v1", cwd=self.work).stdout
        return float(re.search(r"mean return (\S+)", out)[1])


def test_the_wheel_holds_both_packages_with_their_data_and_nothing_else(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (file for name in ("jaxrl", "export") for file in (ROOT / name).rglob("*") if file.is_file())
    assert names == {file.relative_to(ROOT).as_posix() for file in files if "__pycache__" not in file.parts}
    assert {"jaxrl/py.typed", "export/py.typed", "jaxrl/presets/ppo.yaml"} <= names


@pytest.mark.heavy
def test_importing_gives_no_warning_and_no_torch():
    done = run(sys.executable, "-W", "error", "-c", IMPORT_ALL, cwd=ROOT)
    assert done.stdout.endswith(" False\n") and not done.stderr


@pytest.mark.heavy
def test_a_wheel_and_a_git_url_each_run_the_main_job(tmp_path):
    # The torch that these tests run with, since any other would be a download of gigabytes.
    torch = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
    full = Environment(tmp_path / "wheel", f"{build_wheel(tmp_path)}[export]", torch)
    full.check_import()
    (full.work / "export.py").write_text("raise SystemExit('The command has run the export.py of the user.')")
    done = full.jaxrl(*TRAIN, "--export", "policy.pt", PYTHONPATH=str(full.work))
    assert "preset" in done.stderr and "Warning" not in done.stderr
    assert full.score("policy.pt") >= 475
    full.jaxrl("export", "run", "onnx/policy.onnx")  # It is run in onnxruntime before it is kept.
    assert [file.name for file in (full.work / "onnx").iterdir()] == ["policy.onnx"]

    bare = Environment(tmp_path / "git", local_repository(tmp_path / "repository"))
    bare.check_import()
    refusal = bare.jaxrl(*TRAIN, "--export", "policy.pt", status=2).stderr
    assert "[export]" in refusal and refusal.count("\n") == 1 and not any(bare.work.iterdir())
    bare.jaxrl(*TRAIN)
    (bare.packages / "extra.pth").write_text(str(full.packages))  # Last on the path, so it adds only the extra.
    bare.jaxrl("export", "run", "policy.pt")
    assert bare.score("policy.pt") >= 475
    shutil.rmtree(tmp_path)  # Pytest would keep these gigabytes.
