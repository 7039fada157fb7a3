"""Whether ML-Agents' official trainer files train, unchanged but for `max_steps`, against a stand-in game.

`python -m benchmarks.unity_configs FOLDER` takes the `config` folder of ML-Agents' repository. Each behaviour must make
two updates or more and end with an ONNX file, and a file with POCA must be refused by that name. The stand-in has
shapes that fit the file, and a recording of those shapes lies at each `demo_path`. The exit status is 1 if one fails.
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from jaxrl import UsageError, unity
from jaxrl.unity.summaries import Summaries
from tests.support import unity_game

AGENTS = 32


def behavior_flag(name: str, section: dict[str, Any]) -> str:
    """A camera for the visual games and a board for Match3. All have both kinds of action."""
    is_board = section.get("network_settings", {}).get("vis_encode_type") == "match3"
    images = ["chw:3x6x6"] if is_board else ["png-chw:3x20x20"] if re.search("Visual|GridWorld", name) else []
    return unity_game.behavior(name, obs=["8", *images], continuous=2, branches=[3, 2], agents=AGENTS, masks=True)


def steps_for_two_updates(section: dict[str, Any]) -> int:
    hyper = section["hyperparameters"]
    if section["trainer_type"] == "sac":
        return 4 * max(hyper["batch_size"], hyper["buffer_init_steps"]) + 20 * AGENTS
    return 2 * hyper["buffer_size"] + 20 * AGENTS


def check(path: Path) -> tuple[bool, str]:
    """Whether the file does what it should, and a few words on it. It writes in the current folder."""
    text = path.read_text("utf-8")
    document = yaml.safe_load(text)
    sections = {name: document.get("default_settings", {}) | own for name, own in document["behaviors"].items()}
    flags = {name: behavior_flag(name, document.get("default_settings", own)) for name, own in sections.items()}
    steps = max(map(steps_for_two_updates, sections.values()))
    Path("trainer.yaml").write_text(re.sub(r"max_steps: .*", f"max_steps: {steps}", text), "utf-8")
    for recording in set(re.findall(r"demo_path: (.*)", text)):
        unity_game.record(recording.strip(), *flags.values())

    updates, add_update = dict.fromkeys(sections, 0), Summaries.add_update

    def count(summaries: Summaries, metrics: dict[str, float]) -> None:
        updates[summaries.name] += 1
        add_update(summaries, metrics)

    is_poca = any(section["trainer_type"] == "poca" for section in sections.values())
    build, port = unity_game.build("build", *flags.values()), unity_game.free_port()
    try:
        with mock.patch.object(Summaries, "add_update", count), contextlib.redirect_stdout(io.StringIO()):
            results = unity.train("trainer.yaml", env=build, base_port=port, seed=0)
    except UsageError as error:
        return is_poca and "poca" in str(error), f"refused: {error}"
    has_trained = not is_poca and min(updates.values()) >= 2 and all(x.onnx.exists() for x in results.values())
    return has_trained, ", ".join(f"{name} made {number} updates" for name, number in updates.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="the folder, or single files")
    given = [path.resolve() for path in parser.parse_args().paths]
    files, passed = [file for path in given for file in (sorted(path.rglob("*.yaml")) if path.is_dir() else [path])], 0
    warnings.filterwarnings("ignore", "behavioral_cloning is a term")
    for file in files:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            is_right, words = check(file)
        passed += is_right
        verdict = "ok" if is_right else "FAILED"
        print(f"{verdict} {file.parent.name}/{file.name} ({time.perf_counter() - start:.0f} s): {words}", flush=True)
    print(f"{passed} of {len(files)} files do what they should.")
    return int(not files or passed < len(files))


if __name__ == "__main__":
    sys.exit(main())
