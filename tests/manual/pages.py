"""Follow a page of the manual from top to bottom, as a reader would: `python -m tests.manual.pages PAGE`.

`python` blocks run in one namespace and `sh` blocks line by line, all in the working folder. A block whose first line
is `# NAME.py` or `# NAME.yaml` is saved as that file. `py` and `bash` blocks need what a test lacks, such as a cluster.
"""

import importlib.util
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from jaxrl import cli

ROOT = Path(__file__).parents[2]


def blocks(page):
    """The language and the text of each block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(text):
    return [line for line in text.replace("\\\n", " ").splitlines() if shlex.split(line, comments=True)]


def check_without_running(line):
    """Whether `line` would install something, take minutes or wait for Unity's Editor. What it names must exist."""
    match [word for word in shlex.split(line, comments=True) if not re.match("[A-Z_]+=", word)]:
        case ["pip", "install", *_]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
            for names in re.findall(r"(?:\.|jaxrl-bridge)\[(.*?)\]", line):
                assert set(names.split(",")) <= set(extras), line
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        case ["python", "-m", module, *_] if module.startswith("benchmarks."):
            assert importlib.util.find_spec(module), line
        case ["jaxrl", "unity", *arguments] if "--env" not in arguments:
            cli._command.commands["unity"].make_context("unity", arguments)
        case _:
            return False
    return True


def run_command(line):
    """`jaxrl` runs in this process, which has imported JAX already, and it trains for only one update."""
    words = shlex.split(line, comments=True)
    if words[0] == "jaxrl":
        assert cli.main([*words[1:], *["--steps", "1"] * (words[1] == "train")]) == 0, line
    else:
        subprocess.run(["bash", "-c", re.sub("^python ", f"{shlex.quote(sys.executable)} ", line)], check=True)


def follow(page):
    Path("examples").symlink_to(ROOT / "examples")  # The reader has a clone.
    namespace = {"__name__": "__main__"}
    for language, text in blocks(page):
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", text):
            Path(file[1]).write_text(text, "utf-8")
            importlib.invalidate_caches()
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "sh":
            for line in commands(text):
                if not check_without_running(line):
                    run_command(line)


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
