"""HTTP for downloads and look-ups: polite to each host, and kept out of private networks."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from threading import Event, Semaphore
from typing import Any, Self

import httpx

import hrn
from hrn.errors import HrnError

ATTEMPTS = 4
FIRST_PAUSE = 1.0
"""Seconds before the second attempt. Each further pause is twice as long."""
MOST_PAUSE = 300.0
"""A host that asks for a longer pause is left for another run."""
CONNECTIONS_PER_HOST = 4

_THREADS = 16
_SILENT_SECONDS, _WHOLE_SECONDS = 30, 300
_REDIRECTS = 10
_MOST_FAILURES = 10
_PASSING = {408, 425, 429, 500, 502, 503, 504}
_LOCAL_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa")
_CARRYING_IPV4 = [ip_network("64:ff9b::/96"), ip_network("::/96"), ip_network("::ffff:0:0/96")]


class NetworkError(HrnError):
    """Why an address gave nothing. `status` is HTTP's, if the server answered."""

    def __init__(self, cause: str, *, passing: bool = False, status: int | None = None) -> None:
        super().__init__(cause)
        self.passing, self.status = passing, status


@dataclass
class _Host:
    slots: Semaphore = field(default_factory=lambda: Semaphore(CONNECTIONS_PER_HOST))
    paused_until: float = 0.0
    failures: int = 0
    """Addresses in a row on which every attempt failed."""
    public: bool | None = None


class Client:
    """Shared by threads. It goes through the proxy that the environment names, if any."""

    def __init__(self, *, allow_private: bool) -> None:
        self._allow_private = allow_private
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)
        self._closed = Event()
        self._threads = ThreadPoolExecutor(_THREADS)
        # Bodies are never decompressed, so a limit on bytes is one on memory.
        headers = {"User-Agent": f"hrn/{hrn.__version__}", "Accept-Encoding": "identity"}
        try:
            self._http = httpx.Client(headers=headers, timeout=_SILENT_SECONDS)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise HrnError(f"Cannot use the proxy in HTTPS_PROXY or ALL_PROXY: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        self._http.close()

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`function` of each item, in order, computed in the client's threads."""
        return self._threads.map(function, items, buffersize=2_000)

    def read(self, url: str, most_bytes: int) -> bytes:
        """The body at `url`. Passing failures are tried again, unless the host seems down."""
        host, attempt = self._hosts[_parse(url).host], 1
        while host.failures < _MOST_FAILURES:
            try:
                with self.open(url) as response:
                    body = self._body(response, most_bytes)
            except NetworkError as error:
                if not error.passing or attempt == ATTEMPTS:
                    # A server that answers for one broken photo may well have the next.
                    host.failures = (
                        host.failures + 1 if error.passing and error.status != 500 else 0
                    )
                    raise
                self._pause(FIRST_PAUSE * 2 ** (attempt - 1))
                attempt += 1
            else:
                host.failures = 0
                return body
        raise NetworkError(f"not tried, after {_MOST_FAILURES} failures in a row at this host")

    @contextmanager
    def open(self, url: str, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
        """One attempt at a successful response, after any redirects, with its body unread."""
        try:
            request = self._http.build_request("GET", _parse(url), headers=headers)
            for _ in range(_REDIRECTS):
                host = self._hosts[_parse(request.url).host]
                self._guard(request, host)
                with host.slots:
                    while (wait := host.paused_until - time.monotonic()) > 0:
                        self._pause(wait)
                    with closing(self._http.send(request, stream=True)) as response:
                        if response.next_request is None:
                            _require_success(response, host)
                            yield response
                            return
                request = response.next_request
        except httpx.TransportError as error:
            broke = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
            cause = "the connection broke off" if broke else "the connection failed"
            raise NetworkError(f"{cause} ({error})", passing=True) from error
        except (httpx.InvalidURL, UnicodeError) as error:
            raise NetworkError(f"it leads to no valid address ({error})") from error
        raise NetworkError(f"it redirects more than {_REDIRECTS} times")

    def _pause(self, seconds: float) -> None:
        if seconds > MOST_PAUSE:
            raise NetworkError(f"the host asks for a pause of {seconds / 60:.0f} minutes")
        if self._closed.wait(seconds):
            raise NetworkError("stopped")

    def _body(self, response: httpx.Response, most_bytes: int) -> bytes:
        body, deadline = bytearray(), time.monotonic() + _WHOLE_SECONDS
        for chunk in response.iter_raw():
            body += chunk
            if max(len(body), content_length(response) or 0) > most_bytes:
                raise NetworkError(f"it is larger than the limit of {most_bytes / 1e6:g} MB")
            if time.monotonic() > deadline or self._closed.is_set():
                raise NetworkError(f"it did not arrive within {_WHOLE_SECONDS} seconds")
        return bytes(body)

    def _guard(self, request: httpx.Request, host: _Host) -> None:
        """Refuse a host that is private by its name, its addresses, or the one connected to.

        The last check comes before anything is sent, and catches a name whose address changes.
        """
        if self._allow_private:
            return
        name = request.url.raw_host.decode()
        refusal = NetworkError(f"{name} is on a private network, which needs --allow-private")
        if host.public is None:
            host.public = _is_public_host(name)
        if not host.public:
            raise refusal
        direct = False

        def check_peer(event: str, details: dict[str, Any]) -> None:
            nonlocal direct
            if event == "connection.connect_tcp.started":
                direct = details["host"] == name  # A proxy itself is usually private.
            elif event == "connection.connect_tcp.complete" and direct:
                stream = details["return_value"]
                if not is_public(stream.get_extra_info("server_addr")[0]):
                    stream.close()
                    raise refusal

        request.extensions = {**request.extensions, "trace": check_peer}


def content_length(response: httpx.Response) -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def is_public(address: str) -> bool:
    """Whether an IP address is one host on the internet."""
    parsed = ip_address(address)
    if any(parsed in network for network in _CARRYING_IPV4):
        parsed = IPv4Address(int(parsed) & 0xFFFFFFFF)
    site_local = isinstance(parsed, IPv6Address) and parsed.is_site_local
    return parsed.is_global and not parsed.is_multicast and not site_local


def _is_public_host(name: str) -> bool:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        # Behind a proxy, often only the proxy can resolve names.
        name = name.rstrip(".")
        return (
            name.rpartition(".")[2][:1].isalpha()
            and "." in name
            and not name.endswith(_LOCAL_DOMAINS)
        )
    return all(is_public(str(address[0])) for *_, address in found)


def _parse(url: str | httpx.URL) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        valid = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    if not valid:
        raise NetworkError(f"{url} is not a web address")
    return parsed


def _require_success(response: httpx.Response, host: _Host) -> None:
    if response.is_success:
        return
    status = response.status_code
    if status in _PASSING:
        # The pause holds for every thread that talks to this host.
        pause = _seconds(response.headers.get("Retry-After", "")) or FIRST_PAUSE * (status == 429)
        host.paused_until = max(host.paused_until, time.monotonic() + pause)
    cause = f"the server answered {status} {httpx.codes.get_reason_phrase(status)}".strip()
    raise NetworkError(cause, passing=status in _PASSING, status=status)


def _seconds(retry_after: str) -> float:
    """`Retry-After`, which is a number of seconds or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
