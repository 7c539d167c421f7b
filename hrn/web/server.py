"""What hrn's HTTP apps share: who may call them, how they fail, and running one."""

import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from threading import Thread, current_thread, main_thread
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hrn.errors import HrnError, printable

LOOPBACK = "127.0.0.1"
MAX_BODY_BYTES = 100 * 2**20

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(title: str) -> FastAPI:
    """An app that answers an `HrnError` with status 400 and its message as `detail`."""
    # FastAPI's documentation pages load scripts from other hosts.
    return explaining_errors(FastAPI(title=title, docs_url=None, redoc_url=None))


def explaining_errors(app: FastAPI) -> FastAPI:
    @app.exception_handler(HrnError)
    def refuse(request: Request, error: HrnError) -> JSONResponse:
        return JSONResponse({"detail": printable(str(error))}, 400)

    @app.exception_handler(OSError)
    def fail(request: Request, error: OSError) -> JSONResponse:
        return JSONResponse({"detail": printable(str(error))}, 500)

    return app


@dataclass(frozen=True)
class Guard:
    """ASGI middleware that turns away other sites' pages, strangers and oversized requests."""

    app: ASGIApp
    token: str | None = None
    """If given, the app lives under `/TOKEN/`, so that a page's relative links all carry it."""
    local: bool = True
    """Require a loopback name in `Host`, which a site that rebinds its DNS name cannot send."""
    max_bytes: int = MAX_BODY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.max_bytes:
                raise self._too_large()
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        app = self.app
        if refusal := self._refusal(scope):
            app = JSONResponse({"detail": refusal.detail}, refusal.status_code)
        elif self.token:
            scope = {**scope, "root_path": f"/{self.token}"}
        await app(scope, receive_within_limit, send_with_headers)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if self.local and not _is_loopback(host):
            return HTTPException(403, "This server answers only to localhost.")
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            return HTTPException(403, "Pages of other sites may not call this server.")
        first = scope["path"].removeprefix("/").partition("/")[0]
        if self.token and not secrets.compare_digest(first.encode(), self.token.encode()):
            return HTTPException(403, "Open the whole link that hrn printed in the terminal.")
        length = headers.get("content-length", "")
        return self._too_large() if length.isdecimal() and int(length) > self.max_bytes else None

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"A request may hold {self.max_bytes / 2**20:g} MB at most.")


def _is_loopback(host: str) -> bool:
    """Whether a `Host` header names this machine. Any port will do, as a tunnel may change it."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


class Server:
    """A guarded app on a port that is bound at once, so that `url` works before `run` begins."""

    def __init__(
        self,
        app: ASGIApp,
        host: str = LOOPBACK,
        port: int = 0,
        *,
        private: bool = False,
        authenticates: bool = False,
        max_bytes: int = MAX_BODY_BYTES,
        grace_seconds: int = 3,
    ) -> None:
        """Port 0 is any free one. A `private` server needs the random token in its `url`.

        Any other stays on loopback, unless its app `authenticates` callers itself. When it is told
        to stop, the requests in progress get `grace_seconds`.
        """
        family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        if not (private or authenticates or _is_loopback(name)):
            raise HrnError(
                f"Other machines could reach {host or 'this server'}, so it needs a token. Set "
                "HRN_TOKEN to a long secret, or leave out --host."
            )
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise HrnError(
                f"Cannot listen on {host}, port {port}: {error}. Choose another --port."
            ) from error
        # Without this, a small reply waits 40 ms for the acknowledgement of its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = self._socket.getsockname()[:2]
        token = secrets.token_urlsafe(24) if private else None
        self.url = f"http://{name}:{port}/" + (f"{token}/" if token else "")
        # A proxy passes on its own name as the host, which is safe where callers need a token.
        local = ip_address(address).is_loopback and not authenticates
        guarded = Guard(app, token, local, max_bytes)
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                guarded,
                log_config=None,
                access_log=False,
                ws="none",
                timeout_graceful_shutdown=grace_seconds,
            )
        )

    def run(self) -> None:
        """Serve until SIGTERM, or until Ctrl+C, which is then raised as `KeyboardInterrupt`."""
        with self._socket, ExitStack() as stack:
            if current_thread() is main_thread():
                # uvicorn sends the signal again once it has finished, which would end the process.
                before = signal.signal(signal.SIGTERM, self._uvicorn.handle_exit)
                stack.callback(signal.signal, signal.SIGTERM, before)
            self._uvicorn.run([self._socket])

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from a thread while the block runs. Yields `url`."""
        thread = Thread(target=self.run, daemon=True)
        thread.start()
        try:
            yield self.url
        finally:
            self._uvicorn.should_exit = True
            thread.join()
