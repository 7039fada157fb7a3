"""What is read from a host env's `info`: its action mask, and what it says about an episode that has ended."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._base import UsageError
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import masks

Info = Mapping[str, Any] | None

PRESENCE = "jaxrl_presence"
"""The key under which a team's `info` has bool [2, N]: who acted, and who is in the next observation."""

_SUCCESS = ("is_success", "success")  # As Gymnasium-Robotics and Stable-Baselines3 call it, and as Meta-World does.


class MaskReader:
    """Reads the mask of one env from its `info`. A session puts what a method gives under `key` too.

    Attributes:
        method: the name of the env's method that gives the mask, if that is where it comes from.
        key: None for an env without a mask.
        wanted: the keys of `info` that anything reads.
    """

    def __init__(self, spec: EnvSpec, source: masks.MaskSource) -> None:
        self._spec, self._source = spec, source
        self.method = masks.key_in("env", source)
        named = f"{self.method}()" if self.method else masks.key_in("info", source)
        self.key = named or (masks.NAMES[0] if spec.masked else None)
        self._unexpected = masks.NAMES if source is None and self.key is None else ()
        self.wanted = ("episode", PRESENCE, *_SUCCESS, *self._unexpected, *filter(None, [self.key]))
        self._name = f"The action mask of {spec.name}"

    def read(self, info: Info) -> np.ndarray | None:
        """Bool [N], or None for an env without a mask."""
        if self.key is None:
            for key in self._unexpected if info else ():
                if info and info.get(key) is not None:
                    raise UsageError(
                        f'{self._spec.name} gives info["{key}"] in step but not in reset; give it in both, or set '
                        "network.action_mask=False to ignore it."
                    )
            return None
        if not info or self.key not in info:
            raise self._missing()
        return masks.flatten(self._spec.action_space, info[self.key], self._name)

    def with_finals(self, shown: np.ndarray | None, last_infos: Mapping[int, Info]) -> np.ndarray | None:
        """The masks `shown` [B, N], with that of the final observation for each env whose episode has ended.

        No action is taken there, so an env need not give a usable one. Everything then counts as allowed.
        """
        if shown is None:
            return None
        finals = shown.copy()
        for b, info in last_infos.items():
            try:
                finals[b] = self.read(info)
            except UsageError:
                finals[b] = True
        return finals

    def _missing(self) -> UsageError:
        if self.method:
            return UsageError(
                f"action_mask={self._source!r}, but {self._spec.name} has no {self.method}; name another."
            )
        return UsageError(
            f'{self._spec.name} gives no info["{self.key}"] after one of its steps or resets, so the allowed actions '
            "are unknown; give it every time, with None where everything is allowed."
        )


def episode_metrics(last_infos: Mapping[int, Info], count: int) -> dict[str, np.ndarray] | None:
    """Each metric [count] in the `info` of an episode's last step, by env. It is NaN for the envs that lack it."""
    metrics: dict[str, np.ndarray] = {}
    for b, info in last_infos.items():
        if not info:
            continue
        episode = info.get("episode")  # From Gymnasium's RecordEpisodeStatistics, or Stable-Baselines3's Monitor.
        score = episode.get("r") if isinstance(episode, Mapping) else None
        success = next((info[key] for key in _SUCCESS if key in info), None)
        for name, value in [("score", score), ("is_success", success)]:
            if isinstance(value, int | float | np.generic | np.ndarray) and _is_one_number(np.asarray(value)):
                metrics.setdefault(name, np.full(count, np.nan, np.float32))[b] = np.asarray(value).item()
    return metrics or None


def _is_one_number(array: np.ndarray) -> bool:
    return array.size == 1 and array.dtype.kind in "biuf"
