"""The labelling page's HTTP interface. Photos go by their row number, and nodes by their path."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from PIL import Image, ImageOps
from pydantic import BaseModel

from hrn.errors import HrnError
from hrn.labelling.journal import NOT_A_SUBJECT, UNSURE, ConflictError
from hrn.labelling.labeller import Verdict
from hrn.labelling.predictions import LEAST_SPOT_CHECKS
from hrn.labelling.session import Session
from hrn.labelling.views import Views, page
from hrn.reports.pages import STATIC as REPORTS_STATIC
from hrn.taxonomy import ROOT, NodePath
from hrn.web.server import create_app

STATIC = Path(__file__).parent / "static"
PAGE_SIZE = 160
QUESTIONS = 24
_LEAST_SHOWN = 0.005
_SIDES = {"small": 400, "large": 4096}


class ViewRequest(BaseModel):
    name: Literal[
        "next", "confirm", "sample", "suspects", "unknown", "unsure", "empty", "unreadable", "node"
    ]
    node: NodePath | None = None
    shown: list[int] = []
    """The photos that the page has already."""


class PhotoAnswer(BaseModel):
    id: int
    seen: int
    verdict: Literal["label", "reject", "unsure", "clear"]
    node: NodePath | None = None


class Answers(BaseModel):
    answers: list[PhotoAnswer]
    create: bool = False


class TreeEdit(BaseModel):
    node: NodePath | None
    to: NodePath | None


class Undo(BaseModel):
    change: int


def label_app(session: Session) -> FastAPI:
    app, labeller = create_app("hrn label"), session.labeller
    samples = labeller.job.samples
    app.mount("/static", StaticFiles(directory=STATIC))

    def known(row: int) -> int:
        if not 0 <= row < len(samples.ids):
            raise HTTPException(404, f"There is no photo number {row}.")
        return row

    Row = Annotated[int, Depends(known)]

    def describe(views: Views, rows: np.ndarray, blind: bool = False) -> list[dict[str, Any]]:
        """`blind` keeps the model's opinion from swaying the spot checks among `rows`."""
        state, (nodes, probabilities) = views.state, views.ranked
        checks = set(views.waiting_checks.tolist() if blind else ())
        return [
            {
                "id": row,
                "name": samples.images[row],
                "seen": state.version,
                "label": _path(views, state.labels[row]),
                "unsure": state.answers[row].source == UNSURE,
                "confidence": float(views.confidence[row]),
                "candidates": [
                    {"node": _path(views, node), "probability": float(chance)}
                    for node, chance in zip(nodes[row, :3], probabilities[row, :3], strict=True)
                    if chance >= _LEAST_SHOWN and row not in checks
                ],
            }
            for row in rows.tolist()
        ]

    @app.exception_handler(ConflictError)
    def conflict(request: Request, error: ConflictError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 409)

    @app.get("/")
    def index() -> FileResponse:
        return FileResponse(STATIC / "label.html")

    @app.get("/tokens.css")
    def tokens() -> FileResponse:
        return FileResponse(REPORTS_STATIC / "tokens.css")

    @app.get("/api/status")
    def status() -> dict[str, Any]:
        # The next answer reports a journal that cannot be used, and the page must go on till then.
        with suppress(HrnError):
            labeller.journal.refresh()
        learning, views, total = labeller.is_behind, labeller.views(), len(samples.ids)
        curve = [point._asdict() for point in labeller.evaluation.curve]
        answered = len(labeller.checks.answered(views.state, views.unreadable))
        counts = {name: int(rows.sum()) for name, rows in views.members.items()}
        readable = total - counts["unreadable"]
        coarse = int((views.is_open & (views.state.labels != ROOT)).sum())
        return _stamps(views) | {
            "name": samples.name,
            "out": labeller.out.name,
            "learning": learning,
            "reading": labeller.waiting and {"done": total - labeller.waiting, "total": total},
            "failure": " ".join(f"{k} failed. {v}" for k, v in session.failures.copy().items()),
            "counts": counts
            | {"photos": readable, "finished": readable - counts["confirm"], "coarse": coarse},
            "accuracy": curve[-1] if curve else None,
            "curve": curve,
            "plateau": labeller.evaluation.plateau,
            "spotChecks": {
                "possible": len(labeller.checks.rows),
                "needed": LEAST_SPOT_CHECKS,
                "answered": answered,
            },
            "training": session.training,
        }

    @app.get("/api/tree")
    def tree() -> JSONResponse:
        views = labeller.views()
        paths = views.state.tree.paths
        labelled, proposed = map(views.node_counts, (views.state.labels, views.proposed))
        nodes: list[dict[str, Any]] = [
            {"path": path, "labelled": int(labelled[node]), "proposed": int(proposed[node])}
            for node, path in enumerate(paths)
            if path != NOT_A_SUBJECT
        ]
        nodes.sort(key=lambda node: [name.casefold() for name in node["path"]])
        return JSONResponse({"nodes": nodes})

    @app.post("/api/view")
    def view(asked: ViewRequest) -> JSONResponse:
        views, shown = labeller.views(), np.zeros(len(samples.ids), bool)
        shown[list(map(known, asked.shown))] = True
        size = QUESTIONS if asked.name == "next" else PAGE_SIZE
        if asked.name != "node":
            found = views.view(asked.name, shown, size)
        elif (node := views.state.tree.index(asked.node or ())) is None:
            raise HrnError("That node is no longer in the tree.")
        else:
            found = views.node(node, shown)
        blind = asked.name in ("next", "sample")
        groups = [
            {"kind": kind, "node": _path(views, node), "photos": describe(views, rows, blind)}
            for kind, node, rows in page(found, size)
        ]
        return JSONResponse(_stamps(views) | {"groups": groups, "more": bool(groups)})

    @app.post("/api/answers")
    def answer(sent: Answers) -> dict[str, Any]:
        verdicts = [Verdict(known(a.id), a.verdict, a.node or (), a.seen) for a in sent.answers]
        return {"change": labeller.answer(verdicts, sent.create)}

    @app.post("/api/tree")
    def edit_tree(edit: TreeEdit) -> dict[str, Any]:
        return {"change": labeller.edit_tree(edit.node, edit.to)}

    @app.post("/api/undo")
    def undo(sent: Undo) -> dict[str, Any]:
        change, rows = labeller.revert(sent.change)
        return {"change": change, "photos": rows[:1]}

    @app.get("/api/photos/{row}")
    def details(row: Row) -> dict[str, Any]:
        views = labeller.views()
        others = np.flatnonzero(samples.observations == samples.observations[row])
        return {
            "neighbours": describe(views, views.neighbours(row, 6)),
            "observation": describe(views, others[others != row][:30]),
            "columns": [pair for pair in samples.columns.iloc[row].items() if pair[1]],
            "error": labeller.errors.get(row),
        }

    @app.get("/photos/{row}/heat")
    def heat(row: Row) -> Response:
        return _jpeg(labeller.heat_map(row))

    @app.get("/photos/{row}/{size}")
    def photo(row: Row, size: Literal["small", "large"]) -> Response:
        picture = samples.photo(row).open(_SIDES[size] * 3 // 4)
        picture.thumbnail((_SIDES[size], _SIDES[size]))
        picture = _padded(picture) if size == "small" else picture
        return _jpeg(picture, {"Cache-Control": "private, max-age=86400"})

    @app.post("/api/train")
    def train() -> dict[str, Any]:
        session.train()
        return {}

    @app.get("/download/{what}")
    def download(what: Literal["labels", "answers", "model"]) -> FileResponse:
        if what == "labels":
            labeller.save()
            path = labeller.out
        else:
            path = session.answers if what == "answers" else session.run.model
        return FileResponse(path, filename=path.name)

    @app.post("/api/try")
    async def try_photo(request: Request) -> dict[str, Any]:
        return await run_in_threadpool(_try, session, await request.body())

    return app


def _path(views: Views, node: int) -> NodePath | None:
    return None if node == ROOT else views.state.tree.paths[node]


def _stamps(views: Views) -> dict[str, str]:
    """Texts that change whenever anything does, and whenever the proposals do."""
    learned = f"{views.predictions.state.version} {views.predictions.embedding.ready.sum()}"
    return {
        "stamp": f"{views.state.version} {views.unreadable.sum()} {learned}",
        "learned": learned,
    }


def _padded(picture: Image.Image) -> Image.Image:
    """A picture on a plain ground, such as a scan, extended to the shape of the page's tiles."""
    pixels = np.asarray(picture.convert("RGB"), int)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    ground = np.median(border, axis=0).astype(int)
    if (abs(border - ground).max(axis=1) < 8).mean() < 0.8:
        return picture
    width = max(picture.width, picture.height * 4 // 3)
    size = width, max(picture.height, width * 3 // 4)
    return ImageOps.pad(picture.convert("RGB"), size, color=tuple(ground.tolist()))


def _jpeg(picture: Image.Image, headers: dict[str, str] | None = None) -> Response:
    picture.save(content := BytesIO(), "JPEG", quality=88)
    return Response(content.getvalue(), media_type="image/jpeg", headers=headers)


def _try(session: Session, content: bytes) -> dict[str, Any]:
    classifier = session.classifier
    row = classifier.predict([content]).iloc[0].fillna("")
    if row["error"]:
        raise HrnError(row["error"])
    levels = [
        {"level": level, "name": row[level], "probability": float(row[f"{level}_p"])}
        for level in classifier.tree.levels
        if row[level] and row["label"]
    ]
    return {"answer": row["label"], "levels": levels}
