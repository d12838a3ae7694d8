"""The explorer's routes. They are private to its page."""

import contextlib
import functools
import json
import secrets
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response, StreamingResponse

from cftokens.base import home
from cftokens.base.errors import Error
from cftokens.explore import explaining, tree
from cftokens.explore.allowed_models import AllowedModels, split
from cftokens.explore.branching import PROMPT_SHOWN, BranchRequest, grow
from cftokens.explore.choices import choice_at
from cftokens.explore.guard import Guard, failure
from cftokens.explore.jobs import Event, Jobs, Work
from cftokens.explore.messages import in_the_pages_words
from cftokens.explore.sources import LISTED, Sources
from cftokens.records.comparison import Comparison
from cftokens.records.listing import Listed
from cftokens.records.trace import Trace
from cftokens.report.html import explorer_view, render
from cftokens.report.outlines import outline_of

_HERE = Path(__file__).parent
_SHARED = [_HERE.parent / "report" / "templates" / name for name in ("base.css", "views.css", "tokens.js")]
_FILES = {path.name: path for path in (*(_HERE / "static").iterdir(), *_SHARED)}
# Some systems' own tables call JavaScript plain text, and browsers then refuse it.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = "default-src 'self'; style-src-attr 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_HEADERS = [
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
    ("Referrer-Policy", "same-origin"),
]

routes = APIRouter()


class ExplorerServer(uvicorn.Server):
    def __init__(self, allowed: AllowedModels, sources: Sources | None = None) -> None:
        self._jobs = Jobs()
        self.token = secrets.token_urlsafe(24)
        app = FastAPI(openapi_url=None, exception_handlers={Error: _explain, RequestValidationError: _explain_order})
        app.state.allowed, app.state.jobs, app.state.sources = allowed, self._jobs, sources or Sources()
        app.include_router(routes)
        guard = Guard(app, self.token)
        super().__init__(uvicorn.Config(guard, log_level="warning", lifespan="off", ws="none", headers=_HEADERS))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._jobs.cancel_all()  # uvicorn waits for open responses
        await super().shutdown(sockets)


@routes.get("/api/branches")
def list_branches(request: Request) -> dict[str, Any]:
    known = tree.branches()
    branches = [_listed(id, branch, known) for id, branch in known.items()]
    allowed = request.app.state.allowed
    return {"models": list(allowed.models.items()), "couplings": allowed.couplings, "branches": branches}


def _listed(id: str, branch: tree.Branch, known: dict[str, tree.Branch]) -> dict[str, Any]:
    entry = {"id": id} | {name: getattr(branch, name) for name in ("parent", "label", "excerpt", "interrupted")}
    if branch.parent and branch.parent not in known and (own := Listed.of(tree.trace_path(id))):
        # Its label and its excerpt speak of a parent that is gone.
        entry["orphan"] = {"prompt": own.prompt[:PROMPT_SHOWN], "excerpt": own.text[:PROMPT_SHOWN]}
    return entry


@routes.get("/api/traces")
def list_traces(request: Request, search: str = "") -> dict[str, Any]:
    found = request.app.state.sources.search(search)
    shown = [{"name": one.id, "model": one.model, "prompt": one.prompt[:200], "text": one.text[:200]} for one in found]
    return {"traces": shown[:LISTED], "more": len(found) > LISTED}


@routes.post("/api/traces")
def open_trace(request: Request, name: str) -> dict[str, str]:
    return {"branch": request.app.state.sources.open(name, request.app.state.allowed)}


@routes.delete("/api/branches/{id}", status_code=204)
def delete_branch(id: str) -> None:
    home.delete(tree.trace_path(id))


@routes.post("/api/branches/{id}/explanation")
def explain_branch(id: str, question: explaining.Question, request: Request) -> Response:
    return _streamed(request, functools.partial(explaining.explain, id, question, request.app.state.allowed))


@routes.post("/api/branches")
def grow_branch(asked: BranchRequest, request: Request) -> Response:
    return _streamed(request, functools.partial(grow, asked, request.app.state.allowed))


@routes.get("/api/branches/{id}")
def show_branch(id: str, request: Request) -> dict[str, Any]:
    """The branch beside its parent, and the settings that made it."""
    request.app.state.sources.open(tree.trace_path(id).stem, request.app.state.allowed)  # any stored trace will do
    trace, branch = tree.trace(id), tree.branch(id)
    view = {"shown": [id], "html": explorer_view(outline_of(trace))}
    if branch.parent:
        with contextlib.suppress(tree.Missing):
            comparison = Comparison(tree.trace(branch.parent), trace)
            view = {"shown": [branch.parent, id], "html": explorer_view(outline_of(comparison))}
    return view | {
        "settings": _form_values(trace),
        "conversation": len(trace.prompt.changed(system="").messages) > 1 or bool(trace.prompt.tools),
        "constrained": trace.settings.constraint is not None,
        "source": branch.source,
        "explanation": explaining.shown(branch.explained, trace) if branch.explained else None,
    }


def _form_values(trace: Trace) -> dict[str, Any]:
    model, quantization = split(trace.model.unsteered_label)
    values = {name: getattr(trace.settings, name) for name in ("temperature", "coupling", "max_new_tokens")}
    values |= {"prompt": trace.prompt.question, "system": trace.prompt.system or "", "prefill": trace.prompt.prefill}
    return values | {"model": model, "quantization": quantization}


@routes.get("/api/branches/{id}/steps/{number}")
def show_rivals(id: str, number: int) -> dict[str, str]:
    trace = tree.trace(id)
    choice = choice_at(trace, tree.branch(id), number)
    return {"html": render("rivals.html", choice=choice, step=trace.steps[number])}


@routes.get("/api/branches/{id}/trace")
def download_trace(id: str) -> Response:
    return FileResponse(tree.trace_path(id), filename=f"{id}.json")


@routes.delete("/api/jobs/{id}", status_code=204)
async def cancel_job(id: str, request: Request) -> None:
    request.app.state.jobs.cancel(id)


@routes.get("/")
def page() -> Response:
    return static_file("index.html")


@routes.get("/static/{name}")
def static_file(name: str) -> Response:
    if path := _FILES.get(name):
        return FileResponse(path, media_type=_MEDIA_TYPES.get(path.suffix))
    return failure(404, "There is no such file. Open the address that the explorer printed.")


def _streamed(request: Request, work: Work) -> Response:
    return StreamingResponse(_lines(request.app.state.jobs.run(work)), media_type="application/x-ndjson")


async def _lines(events: AsyncIterator[Event]) -> AsyncIterator[str]:
    async for event in events:
        yield json.dumps(event) + "\n"


async def _explain(_: Request, error: Error) -> Response:
    return failure(404 if isinstance(error, tree.Missing) else 400, in_the_pages_words(error))


async def _explain_order(_: Request, error: RequestValidationError) -> Response:
    fault = error.errors()[0]
    return failure(400, f"The request's {fault['loc'][-1]!r} is not usable: {fault['msg']}. Correct it and try again.")
