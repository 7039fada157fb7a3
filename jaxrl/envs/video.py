"""One episode of a policy as a video."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from jaxrl._base import PathLike, UsageError, checks, extras, files, records
from jaxrl.envs import registry
from jaxrl.envs.host import host_env
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.host.sessions import InProcess, Session
from jaxrl.envs.unity.env import UnityEnv

MOST_FRAMES = 2000
_PARTICLES = ("simple_spread", "simple_speaker_listener", "simple_tag")


@contextlib.contextmanager
def recording(env: registry.AnyEnv, out: PathLike) -> Iterator[tuple[Session, Callable[[], None]]]:
    """A session of one env, and a function that adds what it shows now to the video `out`."""
    path = Path(out).expanduser()
    is_gif = checks.choice("video format", path.suffix.removeprefix("."), ("mp4", "gif")) == "gif"
    imageio = extras.require("imageio.v2", "video", "A video")
    if not is_gif:
        extras.require("imageio_ffmpeg", "video", "An mp4 video")
        # Otherwise it starts ffmpeg by a fork, which can deadlock beside JAX's threads.
        os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    drawn = _drawable(env)
    with contextlib.closing(host_env.factory(drawn.source, drawn.options)()) as single:
        rate = single.metadata.get("render_fps") or 30
        settings = {"duration": 1000 / rate, "loop": 0} if is_gif else {"fps": rate, "macro_block_size": 2}
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_path(path) as temporary, imageio.get_writer(temporary, **settings) as writer:
            yield (
                InProcess([single], drawn.spec_in_use, drawn.mask),
                lambda: writer.append_data(_frame(single, drawn.spec.name)),
            )


def _drawable(env: registry.AnyEnv) -> HostEnv:
    """`env` with pictures. A built-in one is drawn by the original that it copies."""
    source: Any = env
    options: dict[str, Any] = {}
    if isinstance(env, UnityEnv):
        raise UsageError(f"{env.spec.name} runs in Unity, which sends no video; record the game's window.")
    if not isinstance(env, HostEnv):
        name = registry.name_of(env)
        options = {key: value for key, value in records.fields(env).items() if key == "continuous_actions"}
        if name not in (*gymnasium.registry, *_PARTICLES) or env != type(env)(**options):
            raise UsageError(f"{name} runs in JAX and draws nothing; give a Gymnasium or PettingZoo env that does.")
        source = f"pettingzoo:mpe2.{name}_v4" if name in _PARTICLES else f"gymnasium:{name}"
    elif env.is_prebuilt:
        raise UsageError("A video needs a single env; pass an id or a callable in place of the vector env.")
    elif callable(env.source):
        return env
    drawn: Any = registry.make(source, render_mode="rgb_array", **options)
    return drawn.with_mask(env.mask) if isinstance(env, HostEnv) else drawn


def _frame(env: gymnasium.Env, name: str) -> np.ndarray:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"{name} cannot be drawn: {error}") from error
    if np.ndim(frame) != 3:  # type: ignore[arg-type]
        raise UsageError(f"{name} gives no picture; make it with render_mode='rgb_array'.")
    return np.asarray(frame)
