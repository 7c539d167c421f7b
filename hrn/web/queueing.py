"""How the service shares one model among requests: admission, batching and their metrics."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import prometheus_client as prometheus
from fastapi import HTTPException, UploadFile
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hrn.images.photo import Photo
from hrn.inference.predictor import Predictor, Scored

MOST_QUEUED_BYTES = 2**30
SILENCE_SECONDS = 30
"""An upload that pauses for longer loses its place."""

_BATCH = 32
_OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")
_DOCS_FILES = "/static-offline-docs"
_DOCS_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"
"""Swagger UI starts from an inline script."""


def upload_name(upload: UploadFile) -> str:
    return upload.filename or "<bytes>"


class Metrics:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "hrn", "registry": self.registry}
        self.seconds = prometheus.Histogram(
            "request_seconds", "Time to answer a request.", ["path", "status"], **own
        )
        self.rows = prometheus.Counter("rows", "Rows given.", ["outcome", "level"], **own)
        self.queue = prometheus.Gauge("queue_requests", "Requests in progress.", **own)
        self.batches = prometheus.Histogram(
            "batch_photos", "Photos per batch.", buckets=[2**power for power in range(9)], **own
        )


class _Job(NamedTuple):
    uploads: Sequence[UploadFile]
    result: Future[Scored]


class Worker:
    """The one thread that runs the model. A batch is what has come while it was busy."""

    def __init__(self, predictor: Predictor, metrics: Metrics) -> None:
        self._predictor, self._metrics = predictor, metrics
        self._encoder = replace(predictor.encoder, cached=False)  # Uploads leave nothing on disk.
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[_Job] = deque()

    async def run[R](self, work: Callable[[], R]) -> R:
        return await asyncio.wrap_future(self._thread.submit(work))

    async def score(self, uploads: Sequence[UploadFile]) -> Scored:
        self._waiting.append(job := _Job(uploads, Future()))
        self._thread.submit(self._next_batch)
        return await asyncio.wrap_future(job.result)

    def _next_batch(self) -> None:
        jobs, ends = [], [0]
        while self._waiting and ends[-1] < _BATCH:
            if (job := self._waiting.popleft()).result.set_running_or_notify_cancel():
                jobs.append(job)
                ends.append(ends[-1] + len(job.uploads))
        if not jobs:
            return
        self._metrics.batches.observe(ends[-1])
        photos = (
            Photo(one.file.read(), alias=upload_name(one)) for job in jobs for one in job.uploads
        )
        try:
            with self._predictor.running():
                scored = self._predictor.score(list(self._encoder.stream(photos)))
        except Exception as error:  # Each request reports it, and the service lives on.
            for job in jobs:
                job.result.set_exception(error)
            return
        for job, start, end in zip(jobs, ends, ends[1:], strict=False):
            job.result.set_result(Scored(*(part[start:end] for part in scored)))  # type: ignore[arg-type]


@dataclass
class Admission:
    """ASGI middleware that checks the token and the queue before any upload is read."""

    app: ASGIApp
    token: str | None
    most_requests: int
    metrics: Metrics
    requests: int = 0
    held_bytes: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path, start = scope["path"], time.perf_counter()

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                known = path if path in ("/predict", "/explain") else "other"
                seconds = time.perf_counter() - start
                self.metrics.seconds.labels(known, message["status"]).observe(seconds)
                if path == "/docs":
                    MutableHeaders(scope=message)["Content-Security-Policy"] = _DOCS_POLICY
            await send(message)

        uploads, refusal = scope["method"] == "POST", None
        if not self._admits(scope):
            advice = "Send the token in the header 'Authorization: Bearer TOKEN'."
            refusal = HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        elif uploads and self.requests >= self.most_requests:
            refusal = _busy()
        if refusal:
            reply = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            await reply(scope, receive, send_counted)
        else:
            await (self._queued if uploads else self.app)(scope, receive, send_counted)

    def _admits(self, scope: Scope) -> bool:
        if not self.token or scope["path"] in _OPEN_PATHS or scope["path"].startswith(_DOCS_FILES):
            return True
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.strip().encode(), self.token.encode())
        return scheme.lower() == "bearer" and matches

    async def _queued(self, scope: Scope, receive: Receive, send: Send) -> None:
        own_bytes = 0

        async def receive_held() -> Message:
            nonlocal own_bytes
            try:
                message = await asyncio.wait_for(receive(), SILENCE_SECONDS)
            except TimeoutError:
                raise HTTPException(408, "The upload stalled. Send it again.") from None
            own_bytes += (size := len(message.get("body", b"")))
            self.held_bytes += size
            if self.held_bytes > MOST_QUEUED_BYTES:
                raise _busy()
            return message

        self.requests += 1
        try:
            with self.metrics.queue.track_inprogress():
                await self.app(scope, receive_held, send)
        finally:
            self.requests -= 1
            self.held_bytes -= own_bytes


def _busy() -> HTTPException:
    return HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
