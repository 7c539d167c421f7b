"""`hrn serve`: photos in over HTTP, and the rows of `predict` out."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, Literal

import prometheus_client as prometheus
from fastapi import APIRouter, Depends, FastAPI, File, HTTPException, Query, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse, Response
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from starlette.types import ASGIApp

import hrn
from hrn.data.samples import Sample
from hrn.errors import HrnError, printable
from hrn.images.photo import Photo
from hrn.inference.answers import Ranking, records
from hrn.inference.checklist import Names, allowed_nodes
from hrn.inference.decisions import DEFAULT_ACCURACY, thresholds_for
from hrn.inference.loading import load
from hrn.inference.observations import Pooling, with_observations
from hrn.inference.predictor import Predictor, Scored
from hrn.limits import LIMITS
from hrn.progress import log
from hrn.taxonomy import ROOT
from hrn.web.queueing import Admission, Metrics, Worker, upload_name
from hrn.web.server import LOOPBACK, MAX_BODY_BYTES, Server, explaining_errors

MOST_PHOTOS = 256
"""In one request."""
MOST_PIXELS = 70_000_000
"""Below hrn's own limit, as a stranger's small PNG may unpack to gigabytes."""
_GRACE_SECONDS = 300


def serve(
    model: str | Path | Predictor | None = None,
    host: str = LOOPBACK,
    port: int = 8000,
    *,
    token: str | None = None,
    accuracy: float = DEFAULT_ACCURACY,
    only: Names | None = None,
    queue: int = 128,
    device: str | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl+C, and then finish the requests in progress.

    With a `token`, by default `HRN_TOKEN`, callers must send it as a bearer token. Any `host` but
    loopback needs one.
    """
    token = token or os.environ.get("HRN_TOKEN") or None
    predictor = model if isinstance(model, Predictor) else load(model, device)
    app = service_app(predictor, token=token, accuracy=accuracy, only=only, queue=queue)
    server = Server(app, host, port, authenticates=bool(token), grace_seconds=_GRACE_SECONDS)
    log.info(f"Serving at {server.url} (try it at {server.url}docs).")
    server.run()


class Row(BaseModel, extra="allow"):
    """A row of `predict`. Each level adds its likeliest node, LEVEL, and that node's LEVEL_p."""

    label: str = Field(description="The answer; empty where even the top level is unsure.")
    level: str
    confidence: float | None
    error: str = Field(description="Why the photo could not be read; else empty.")
    runner_up: str
    runner_up_p: float | None


class Node(BaseModel):
    name: str
    path: str
    level: str
    parent: int | None = Field(description="Its position among the nodes.")


class Tree(BaseModel):
    levels: list[str]
    nodes: list[Node]


class Refusal(BaseModel):
    detail: str


_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": meaning}
    for status, meaning in {
        400: "The request cannot be answered as it is.",
        401: "The token is missing or wrong.",
        403: "The request came from another site's page.",
        408: "The upload stalled.",
        413: f"Over {MAX_BODY_BYTES // 2**20} MB, or {MOST_PHOTOS} photos.",
        422: "A parameter is missing or invalid.",
        503: "The queue is full. Try again after Retry-After seconds.",
    }.items()
}


def service_app(
    predictor: Predictor,
    *,
    token: str | None = None,
    accuracy: float = DEFAULT_ACCURACY,
    only: Names | None = None,
    queue: int = 128,
) -> ASGIApp:
    if queue < 1:
        raise HrnError(f"--queue must be at least 1, not {queue}.")
    if token and not (token.isascii() and token.isprintable() and " " not in token):
        raise HrnError("A token travels in a header. Use ASCII letters, digits and punctuation.")
    tree, metrics = predictor.tree, Metrics()
    thresholds = lru_cache(64)(partial(thresholds_for, predictor.held_out))
    predictor.thresholds(accuracy)
    allowed = None if only is None else allowed_nodes(tree, only)
    worker, pool = Worker(predictor, metrics), Pooling(tree)
    bearer = [Depends(HTTPBearer(auto_error=False))] if token else []  # `Admission` checks it
    routes = APIRouter(responses=_REFUSALS, dependencies=bearer)

    def rows(names: list[str], scored: Scored, wish: float, per: str) -> list[dict[str, Any]]:
        probabilities, whitened, errors = scored
        if per == "observation":
            probabilities = pool(probabilities, whitened)[None]
            errors = [" ".join(filter(None, errors))]
        ranking = Ranking.of(tree, probabilities, errors, allowed)
        table = ranking.table(tree, names[: len(errors)], thresholds(wish))
        if per == "observation":
            samples = [Sample(Photo(name), name, "", {}, None) for name in names]
            table = with_observations(table, [samples])
        return records(table)

    @routes.post("/predict", response_model=list[Row])
    async def predict(
        photos: Annotated[list[UploadFile], File(description="JPEG, PNG, WebP, TIFF or HEIC.")],
        accuracy: Annotated[
            float, Query(gt=0, lt=1, description="The share of answers that should be right.")
        ] = accuracy,
        per: Annotated[
            Literal["photo", "observation"],
            Query(description="`observation` answers the request's photos together."),
        ] = "photo",
    ) -> Response:
        """Name each photo, at the deepest level that the model is sure of."""
        if len(photos) > MOST_PHOTOS:
            raise HTTPException(413, f"A request may hold {MOST_PHOTOS} photos at most.")
        scored = await worker.score(photos)
        found = await asyncio.to_thread(rows, list(map(upload_name, photos)), scored, accuracy, per)
        for row in found:
            outcome = "answered" if row["label"] else "unreadable" if row["error"] else "unsure"
            metrics.rows.labels(outcome, row["level"]).inc()
        return JSONResponse(found)

    @routes.post(
        "/explain", response_class=Response, responses={200: {"content": {"image/png": {}}}}
    )
    async def explain(
        photo: UploadFile,
        node: Annotated[
            str, Query(max_length=1000, description="Map this node and its ancestors instead.")
        ] = "",
    ) -> Response:
        """Draw where the model looked, with a heat map per level. An exported model cannot."""

        def draw() -> bytes:
            content, picture = BytesIO(photo.file.read()), BytesIO()
            content.name = upload_name(photo)
            predictor.explain(content, node or None).figure.save(picture, "PNG", compress_level=3)
            return picture.getvalue()

        return Response(await worker.run(draw), media_type="image/png")

    @routes.get("/tree")
    def nodes() -> Tree:
        """The taxonomy, parents first."""
        listed = [
            Node(
                name=tree.name(node),
                path=tree.full_name(node),
                level=tree.levels[tree.level[node]],
                parent=None if parent == ROOT else parent,
            )
            for node, parent in enumerate(tree.parent.tolist())
        ]
        return Tree(levels=list(tree.levels), nodes=listed)

    @routes.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    def counters() -> Response:
        """Requests, latency, answers, batches, the queue and memory, in Prometheus' format."""
        text = prometheus.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    app = FastAPIOffline(title="hrn", version=hrn.__version__, redoc_url=None, lifespan=_limited)
    app.include_router(routes)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded, however busy it is. It needs no token."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def start() -> Response:
        return RedirectResponse("docs")

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        causes = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}." for one in error.errors())
        return JSONResponse({"detail": printable(" ".join(causes)[:1000])}, 422)

    return Admission(explaining_errors(app), token, queue, metrics)


@asynccontextmanager
async def _limited(app: FastAPI) -> AsyncIterator[None]:
    before, LIMITS["pixels"] = LIMITS["pixels"], MOST_PIXELS
    yield
    LIMITS["pixels"] = before
