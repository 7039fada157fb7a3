"""How a game is started and run. The names and the defaults are those of `mlagents-learn`."""

import dataclasses

from jaxrl._base import PathLike

EDITOR_PORT = 5004


@dataclasses.dataclass(frozen=True)
class Engine:
    """Unity's own settings, which every build is told at its first reset."""

    width: int = 84
    height: int = 84
    quality_level: int = 5
    time_scale: float = 20.0
    target_frame_rate: int = -1
    capture_frame_rate: int = 60


@dataclasses.dataclass(frozen=True)
class GameOptions:
    """Without an `env_path`, the game is the Editor.

    Attributes:
        base_port: build i dials this plus i, and gets `seed` plus i. None is 5005, or 5004 for the Editor.
        timeout_wait: the seconds to wait for a build to connect, and for each of its steps.
        no_graphics_monitor: like `no_graphics`, but for all builds except the first.
        max_lifetime_restarts: of each build. −1 is no limit, as for `restarts_rate_limit_n`.
        log_folder: where each build writes `Player-i.log`. None leaves that to Unity.
    """

    env_path: PathLike | None = None
    env_args: tuple[str, ...] = ()
    num_envs: int = 1
    num_areas: int = 1
    base_port: int | None = None
    timeout_wait: float = 60
    seed: int = 0
    no_graphics: bool = False
    no_graphics_monitor: bool = False
    max_lifetime_restarts: int = 10
    restarts_rate_limit_n: int = 1
    restarts_rate_limit_period_s: float = 60
    engine: Engine = Engine()
    log_folder: PathLike | None = None
