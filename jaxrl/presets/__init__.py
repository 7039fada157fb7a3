"""Tuned settings that `jaxrl train` starts from: one YAML file for each algorithm, keyed by env id."""

from importlib import resources
from typing import Any

import yaml

__all__ = ["find"]


def find(algorithm: str, env_id: str) -> dict[str, Any]:
    """The preset as plain data, in the form of a settings file; empty if there is none.

    >>> find("ppo", "gymnasium:CartPole-v1") == find("ppo", "CartPole-v1") != {}
    True
    """
    file = resources.files(__name__) / f"{algorithm}.yaml"
    table = yaml.safe_load(file.read_text("utf-8")) if file.is_file() else {}
    return table.get(env_id.removeprefix("gymnasium:"), {})
