"""What each release of ML-Agents wrote when `tests/mlagents_releases/record.py` ran it."""

import zipfile
from pathlib import Path

RELEASES = ["0.25.1", "0.26.0", "0.27.0", "0.28.0", "0.29.0", "0.30.0", "1.0.0", "1.1.0"]


def unpack(release, folder):
    """Make `folder` the one in which `mlagents-learn` ran, and return its `results`."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "mlagents_releases" / f"{release}.zip") as archive:
        archive.extractall(folder)
    return folder / "results"
