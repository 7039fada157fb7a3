"""One host env in a process of its own. This file is also the program of that process, so it imports no JAX.

Gymnasium's `AsyncVectorEnv` would import the user's main script again in every worker, and its workers die of the
Ctrl-C that is meant to make training save.
"""

import contextlib
import inspect
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

_SECONDS_TO_CLOSE = 3.0


class Worker:
    """The parent's end. Each `send` is answered by one `receive`, and so is the making of the env."""

    def __init__(self, name: str, make: bytes, mask_method: str | None, info_keys: tuple[str, ...]) -> None:
        """`name` says which env this is in an error, and `make` comes from `pack`. Only `info_keys` come back."""
        command, self._name = [sys.executable, "-P", __file__], name
        # Outside the terminal's process group, so that Ctrl-C reaches only the parent.
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        self._deadline = float("inf")
        self.send(sys.path, make, mask_method, info_keys)

    def send(self, *message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` will report the death.
            _write(self._process.stdin, message)

    def receive(self) -> Any:
        try:
            result, failure = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.close()
            status = self._process.returncode
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise ChildProcessError(f"The process of {self._name} {how}.") from None
        if failure is not None:
            error = ChildProcessError(f"The process of {self._name} raised {result}")
            error.add_note(failure)
            raise error
        return result

    def hang_up(self) -> None:
        """Let the process close its env and end. The time that it has for that starts now."""
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_CLOSE)
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()

    def close(self) -> None:
        """Wait a little for the process to end, and then kill it."""
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(self._deadline - time.monotonic())
        self.kill()

    def kill(self) -> None:
        """End the process if it is still there, with any simulator that it has started."""
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.wait()


class MaskInInfo:
    """An env whose mask comes from a `method`, as for sb3-contrib. Its result goes into `info`, under "method()"."""

    def __init__(self, env: Any, method: str) -> None:
        self._env, self._method, self.close = env, method, env.close

    def reset(self, *, seed: int | None) -> tuple[object, ...]:
        *values, info = self._env.reset(seed=seed)
        return *values, self._with_mask(info)

    def step(self, action: object) -> tuple[object, ...]:
        *values, info = self._env.step(action)
        is_over = any(map(np.any, values[2:]))  # A game that is over may have no mask.
        return *values, info if is_over else self._with_mask(info)

    def _with_mask(self, info: dict[str, object] | None) -> dict[str, object] | None:
        if not self._env.has_wrapper_attr(self._method):
            return info
        found = self._env.get_wrapper_attr(self._method)
        return {**(info or {}), f"{self._method}()": found() if callable(found) else found}


def has_method(env: Any, name: str) -> bool:
    """Whether `env`, or an env that it wraps, has a method `name` that needs no arguments."""
    try:
        inspect.signature(env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def pack(make: Callable[[], object]) -> bytes:
    """`make` for another process. Lambdas, and classes of a script or a notebook, go by value."""
    return pickle.dumps(CloudpickleWrapper(make))


def _write(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer until the parent hangs up or the env raises."""
    sys.path[:], make, mask_method, info_keys = pickle.load(requests)
    env: Any = None
    try:
        env, result = pickle.loads(make)(), None
        env = MaskInInfo(env, mask_method) if mask_method else env
        while True:
            _write(replies, (result, None))
            if not requests.peek(1):  # type: ignore[attr-defined]
                return
            method, argument = pickle.load(requests)
            *values, info = env.step(argument) if method == "step" else env.reset(seed=argument)
            # The rest of `info` is never used, and may be large or impossible to send.
            result = (*values, {key: info[key] for key in info_keys if key in (info or ())})
    except Exception as error:
        _write(replies, (f"{type(error).__name__}: {error}", traceback.format_exc().rstrip()))
    finally:
        if env is not None:
            env.close()


def _outlive_no_parent(parent: int) -> None:
    """End this process soon after its parent. An env that is stuck in a step would not notice the closed pipe."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(_SECONDS_TO_CLOSE)
    os._exit(1)


def _main() -> None:
    # A scheduler signals all processes of a job, and the parent needs its envs until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_outlive_no_parent, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError), open(os.dup(0), "rb") as inp, open(os.dup(1), "wb") as out:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # What the env prints must not get among the replies.
        _serve(inp, out)


if __name__ == "__main__":
    _main()
