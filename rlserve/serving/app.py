"""The server's ASGI app and its routes."""

import asyncio
import contextlib
import hmac
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib import resources
from typing import Any, Protocol

import orjson
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.serving import bodies, open_inference, openapi
from rlserve.serving.batching import Batcher
from rlserve.serving.errors import Refusal
from rlserve.serving.metrics import Metrics
from rlserve.serving.mismatch import mismatch, shown, suggestion
from rlserve.serving.reload import logger
from rlserve.serving.rewards import RewardFile, checked_rewards
from rlserve.serving.served_policy import ServedPolicy
from rlserve.serving.settings import Settings
from rlserve_runtime.acting.line_file import LogError
from rlserve_runtime.acting.log import open_log
from rlserve_runtime.engines.decision import decision_id

_Headers = list[tuple[bytes, bytes]]
_Handler = Callable[[Scope, bytes], Awaitable[tuple[bytes, _Headers]]]

_JSON: _Headers = [(b"content-type", b"application/json")]
_JSON_LENGTH = "inference-header-content-length"
_FIELDS = frozenset(openapi.FIELDS)
_UNNAMED_HOST = re.compile(rb"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_MOST_UPLOADS = 8  # How many bodies of the maximum size may be partly received at once.
# These need no token: health probes have none, and the docs page asks for it itself.
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready", "/docs")


class Source(Protocol):
    """Provides the current policy. `look` checks for a new one: it may block, and may update `model` and `refused`."""

    model: ServedPolicy
    refused: int

    def look(self) -> None: ...


def make_app(source: Source, settings: Settings) -> ASGIApp:
    service = _Service(source, settings)
    page = (resources.files(__package__) / "docs.html").read_text(encoding="utf-8")
    act, infer = _Endpoint("act", service.act, service), _Endpoint("infer", service.infer, service)
    routes = [
        Route("/act", act, methods=["POST"]),
        Route("/reward", _Endpoint("reward", service.reward, service), methods=["POST"]),
        *(
            _get(path, lambda _: open_inference.SERVER) for path in ("/v2", "/v2/")
        ),  # The protocol's documents have both.
        _get("/v2/health/live", lambda _: {"live": True}),
        _get("/v2/health/ready", lambda _: service.ready()),
        _get("/manifest", lambda _: {key: x for key, x in service.model.document.items() if key != "reference"}),
        _get("/metrics", lambda _: Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)),
        _get("/openapi.json", lambda _: openapi.document(service.model, settings)),
        _get("/docs", lambda _: HTMLResponse(page)),
    ]
    for path in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{path}/infer", infer, methods=["POST"]),
            _get(path, lambda scope: open_inference.metadata(service.named(scope), settings.name)),
            _get(f"{path}/ready", lambda scope: service.named(scope) and service.ready(name=settings.name)),
        ]
    router = Starlette(
        routes=routes, exception_handlers={Refusal: _refuse, HTTPException: _refuse}, lifespan=service.watching
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """Sends `/act` past the router and its middleware, which cost a third as much as a decision."""
        await (act if scope.get("path") == "/act" and scope.get("method") == "POST" else router)(scope, receive, send)

    return _Guarded(app, settings.token) if settings.token else app


class _Service:
    def __init__(self, source: Source, settings: Settings) -> None:
        self.model, self.metrics, self.settings, self._source = source.model, Metrics(), settings, source
        self.metrics.policy_id = self.model.manifest.id
        self._log = open_log(settings.log) if settings.log else None
        self._rewards = RewardFile(settings.rewards) if settings.rewards else None
        self._batcher = Batcher(settings, self._log, self.metrics)
        self.room_for_uploads = _MOST_UPLOADS * settings.max_body

    def ready(self, **fields: str) -> Response:
        """Answers a readiness probe. The server is not ready if it cannot write its log or its rewards."""
        try:
            for file in (self._log, self._rewards):
                if file:
                    file.probe()
        except LogError:
            return JSONResponse(fields | {"ready": False}, 503)
        return JSONResponse(fields | {"ready": True})

    async def act(self, scope: Scope, body: bytes) -> tuple[bytes, _Headers]:
        fields, model = bodies.parsed_object(body), self.model
        if not _FIELDS.issuperset(fields):
            unknown = min(fields.keys() - _FIELDS)
            raise Refusal("body", f"There is no field named {shown(unknown)}. {suggestion(unknown, openapi.FIELDS)}")
        try:
            ask = model.ask(fields)
            batch, row = await self._batcher.submit(model, (ask,))
        except Refusal as refusal:
            raise _reworded(refusal, model, fields) from None
        header, id, t, _, reset, _, _, _, extras = ask
        seed = header.seed
        reply = {
            "action": batch.actions[row],
            "log_prob": batch.log_probs[row],
            "decision_id": decision_id(seed, id, t),
            "policy_id": model.manifest.id,
            "seed": seed,
            "id": id,
            "t": t,
            "reset": reset,
            "snapshot": batch.snapshots[row],
        }
        if batch.labels:
            reply["label"] = batch.labels[row]
        if extras:
            reply["extras"] = {name: batch.outcome.extras[name][row].tolist() for name in extras}
        return orjson.dumps(reply), _JSON

    async def reward(self, scope: Scope, body: bytes) -> tuple[bytes, _Headers]:
        if self._rewards is None:
            raise Refusal(None, "This server keeps no rewards. Start it with --rewards FILE.", 404)
        rewards = checked_rewards(bodies.parsed(body), self.settings.max_batch)
        self._rewards.write(rewards)
        self.metrics.rewards += len(rewards)
        return orjson.dumps({"recorded": len(rewards)}), _JSON

    async def infer(self, scope: Scope, body: bytes) -> tuple[bytes, _Headers]:
        model, headers = self.named(scope), Headers(scope=scope)
        body = bodies.inflated(body, headers.get("content-encoding", "identity").lower(), self.settings.max_body)
        length = headers.get(_JSON_LENGTH, str(len(body)))
        if not (length.isascii() and length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
            raise Refusal(_JSON_LENGTH, f"It is {shown(length)}, but the whole body has {len(body):,} bytes.")
        most = min(self.settings.max_batch, self.settings.max_queue)
        fields, binary = bodies.parsed_object(body[: int(length)]), body[int(length) :]
        request = open_inference.read_request(model, fields, binary, most)
        batch, row = await self._batcher.submit(model, request.asks)
        text, binary = open_inference.write_reply(model, self.settings.name, request, batch, row)
        if not binary:
            return text, _JSON
        return text + binary, [
            (b"content-type", b"application/octet-stream"),
            (_JSON_LENGTH.encode(), b"%d" % len(text)),
        ]

    def named(self, scope: Scope) -> ServedPolicy:
        """Returns the model that the path names. Version 1 always means the current one, as some clients send that."""
        model, given = self.model, scope["path_params"]
        name, version = self.settings.name, model.manifest.id
        if given["name"] != name:
            raise Refusal(None, f"There is no model {shown(given['name'])}. This is {shown(name)}.", 404)
        if given.get("version", "1") not in ("1", version):
            raise Refusal(None, f"There is no version {shown(given['version'])}. This is {shown(version)}.", 404)
        return model

    @contextlib.asynccontextmanager
    async def watching(self, _: object) -> AsyncIterator[None]:
        task = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            task.cancel()

    async def _watch(self) -> None:
        while self.settings.poll:
            await asyncio.sleep(self.settings.poll)
            try:
                await asyncio.to_thread(self._source.look)
            except Exception as error:  # The next file may be good, so the watcher must survive any error.
                logger.error(
                    "Still serving policy %s, as the check for a new one failed: %r", self.metrics.policy_id, error
                )
            self.metrics.swaps["refused"] = self._source.refused
            if self._source.model is not self.model:
                self.model = self._source.model
                self.metrics.policy_id = self.model.manifest.id
                self.metrics.swaps["swapped"] += 1


class _Endpoint:
    """An endpoint that limits the body's size and records metrics. It uses raw ASGI, to save two objects per call."""

    def __init__(self, route: str, handle: _Handler, service: _Service) -> None:
        self._route, self._handle, self._metrics, self._most = route, handle, service.metrics, service.settings.max_body
        self._service, self._is_open = service, not service.settings.token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 500
        try:
            for name, value in scope["headers"] if self._is_open else ():
                if name == b"origin":
                    _refuse_other_sites(value, dict(scope["headers"]).get(b"host"))
            message = await receive()
            body = message.get("body")
            if body is None or message.get("more_body") or len(body) > self._most:
                body = await self._read_rest(message, receive)
            try:
                body, headers = await self._handle(scope, body)
            except LogError as error:
                logger.error("%s", error)
                lost = "No reward was recorded" if self._route == "reward" else "No decision is given"
                raise Refusal(None, f"{lost}, as the server cannot write its file. Try again.", 503) from None
            except RecursionError:  # The parser accepts deeper nesting than Python can traverse.
                raise Refusal("body", "It is nested too deeply. Send what /openapi.json describes.") from None
            except Refusal:
                raise
            except Exception:  # The web server would answer this in plain text, not JSON.
                logger.exception("A request to %s failed.", self._route)
                raise Refusal(None, "The server failed on this request. Its log says why.", 500) from None
            status, headers = 200, [*headers, (b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        except Refusal as refusal:
            status = refusal.status
            await _refusal(refusal)(scope, receive, send)
        finally:
            self._metrics.requests[self._route, status] += 1
            self._metrics.seconds.observe(time.perf_counter() - began)

    async def _read_rest(self, message: Message, receive: Receive) -> bytes:
        service, body, held = self._service, bytearray(), 0
        try:
            while message["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > self._most:
                    raise bodies.too_long(self._most)
                if not message.get("more_body"):
                    return bytes(body)
                service.room_for_uploads, held = service.room_for_uploads + held - len(body), len(body)
                if service.room_for_uploads < 0:
                    raise Refusal(None, "Too many large requests are being read. Try again shortly.", 429)
                message = await receive()
            raise Refusal(None, "The client left.", 499)
        finally:
            service.room_for_uploads += held


class _Guarded:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in _OPEN_PATHS:
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._token):
                app = _refusal(Refusal("authorization", "Send the server's token, as 'Bearer TOKEN'.", 401))
        await app(scope, receive, send)


def _reworded(refusal: Refusal, model: ServedPolicy, fields: dict[str, Any]) -> Refusal:
    """The runtime's checks are fast, but speak of Python's types. So a field that they refuse is held to its schema."""
    name = refusal.field or ""
    if refusal.status != 400 or fields.get(name) is None:
        return refusal
    schema = openapi.act_fields(model).get(name)
    fault = mismatch(schema, fields[name], name) if schema else None
    return Refusal(name, fault) if fault else refusal


def _refuse_other_sites(origin: bytes, host: bytes | None) -> None:
    """Refuses browser requests from other sites. Any page can post here, but the browser then sets Origin to its site.

    A site can also point its own DNS name at this machine, so only an IP address or localhost is accepted.
    """
    site = origin.partition(b"://")[2]
    if site != host or not _UNNAMED_HOST.fullmatch(site):
        raise Refusal("origin", "A page of another site may call only a server that has a token. Set one.", 403)


def _get(path: str, answer: Callable[[Scope], Any]) -> Route:
    async def endpoint(request: Request) -> Response:
        result = answer(request.scope)
        return result if isinstance(result, Response) else Response(json.dumps(result), media_type="application/json")

    return Route(path, endpoint)


def _refusal(refusal: Refusal) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(refusal.status)
    text = json.dumps({"error": str(refusal), "field": refusal.field})
    return Response(text, refusal.status, headers, "application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return _refusal(error)
    assert isinstance(error, HTTPException)
    message = f"{error.detail}. /docs lists the routes."
    return JSONResponse({"error": message, "field": None}, error.status_code, error.headers)
