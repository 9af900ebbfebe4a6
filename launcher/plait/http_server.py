"""Takes the port, and runs the application on it."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from plait.errors import Fatal


def bind(hostname: str, port: int, client_seconds: float) -> socket.socket:
    """Take the port before the slow work. Connections are refused until the server is ready."""
    with _listening(hostname, port):
        family, kind, protocol, _, address = socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":  # the kernel then drops a client that takes nothing for this long
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * client_seconds))
        listener.bind(address)
        return listener


@contextlib.contextmanager
def _listening(hostname: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise Fatal(
            f"cannot listen on {hostname}, port {port}: {cause}; choose another --port or --hostname"
        ) from error


def address_of(hostname: str, port: int) -> str:
    return f"[{hostname}]:{port}" if ":" in hostname else f"{hostname}:{port}"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the supervisor's


@contextlib.asynccontextmanager
async def serving(listener: socket.socket, app: ASGIApp) -> AsyncIterator[str]:
    """Gives the URL."""
    hostname, port = listener.getsockname()[:2]
    with _listening(hostname, port):
        listener.listen()
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2))
    task = asyncio.ensure_future(server.serve([listener]))
    try:
        yield f"http://{address_of(hostname, port)}"
    finally:
        server.should_exit = True
        await task
