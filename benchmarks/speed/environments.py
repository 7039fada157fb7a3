"""Each peer's own Python environment, so that one peer's pins or failure take no other with it."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".venv-peers"
_PLUGINS = {"jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13", "libtpu": "tpu"}


def python(library: str) -> Path:
    return Path(sys.executable) if library == "jaxrl" else FOLDER / library.lower() / "bin" / "python"


def is_installed(library: str) -> bool:
    return library == "jaxrl" or (_stamp(library).exists() and _stamp(library).read_text() == _requirements(library))


def install(library: str) -> None:
    """Do nothing if it is up to date. A failure is only printed, and the peer's figures are then missing."""
    if is_installed(library):
        return
    folder, requirements = _stamp(library).parent, _requirements(library)
    print(f"Installing {library} in {folder}.", file=sys.stderr)
    _stamp(library).unlink(missing_ok=True)
    pip = [python(library), "-m", "pip", "install", "--quiet", "--no-compile", "--requirement", "/dev/stdin"]
    try:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(pip, input=requirements, text=True, check=True)
    except subprocess.CalledProcessError:
        print(f"{library} could not be installed, and the benchmark goes on without it.", file=sys.stderr)
    else:
        _stamp(library).write_text(requirements)


def _stamp(library: str) -> Path:
    return FOLDER / library.lower() / "installed.txt"


def _requirements(library: str) -> str:
    """Rejax gets the JAX that jaxrl has, for the same accelerator."""
    listed = (Path(__file__).parent / "peers" / f"{library.lower()}.txt").read_text()
    if library != "Rejax":
        return listed
    installed = {distribution.name.replace("_", "-") for distribution in importlib.metadata.distributions()}
    extras = ",".join(extra for name, extra in _PLUGINS.items() if name in installed)
    return f"{listed}jax[{extras}]=={importlib.metadata.version('jax')}\n"
