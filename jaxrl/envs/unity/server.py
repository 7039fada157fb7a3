"""The gRPC server that one Unity process calls. Unity is the client, and is frozen until its call is answered."""

import concurrent.futures
import errno
import functools
import os
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

from jaxrl._base import GameError, extras

_SERVICE = "communicator_objects.UnityToExternalProto"
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or two runs on one port would each get some of the other's builds.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
)


class Server:
    """Listens on loopback only. Each message that `receive` gives is answered by one `send`.

    Args:
        farewell: the answer to every call after `dismiss`.
    """

    def __init__(self, port: int, farewell: bytes) -> None:
        grpc = extras.require("grpc", "unity", "Training in Unity")
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._farewell, self._is_dismissed = farewell, False
        addresses = free_addresses(port)
        methods = {"Exchange": grpc.unary_unary_rpc_method_handler(self._exchange)}
        self._worker = _DaemonExecutor()
        self._server = grpc.server(
            self._worker, [grpc.method_handlers_generic_handler(_SERVICE, methods)], options=_OPTIONS
        )
        try:
            for address in addresses:
                self._server.add_insecure_port(address)
        except RuntimeError:
            self._worker.shutdown()
            raise _in_use(port) from None
        self._server.start()

    def receive(self, timeout: float) -> bytes | None:
        """Unity's next message, or None after `timeout` seconds."""
        try:
            return self._requests.get(timeout=timeout)
        except queue.Empty:
            return None

    def send(self, reply: bytes) -> None:
        self._replies.put(reply)

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._replies.put(self._farewell)

    def close(self) -> None:
        """Free the port, once the farewell has had a moment to leave."""
        self.dismiss()
        self._server.stop(grace=1).wait()
        self._worker.shutdown()

    def _exchange(self, request: bytes, context: object) -> bytes:
        if self._is_dismissed:
            return self._farewell
        self._requests.put(request)
        return self._replies.get()


def free_addresses(port: int) -> list[str]:
    """`port` at each address that `localhost` can stand for. It must be free at all of them, as Unity may dial any."""
    addresses = []
    for family, host, written in ((socket.AF_INET, "127.0.0.1", "127.0.0.1"), (socket.AF_INET6, "::1", "[::1]")):
        try:
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise _in_use(port) from None
            if family == socket.AF_INET:  # Many containers have no IPv6.
                reason = os.strerror(error.errno or 0)
                raise GameError(f"Port {port} cannot be opened ({reason}); choose another --base-port.") from None
        else:
            addresses.append(f"{written}:{port}")
    return addresses


def _in_use(port: int) -> GameError:
    return GameError(f"Port {port} is in use, perhaps by another run; end that, or choose another --base-port.")


class _DaemonExecutor(concurrent.futures.Executor):
    """One thread. Python waits for a ThreadPoolExecutor at exit, so there a call without an answer would hang it."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[concurrent.futures.Future, Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="unity", daemon=True).start()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future:
        future: concurrent.futures.Future = concurrent.futures.Future()
        self._jobs.put((future, functools.partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            future.set_result(job())
