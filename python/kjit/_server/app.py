"""The routes, and the server's life."""

import asyncio
import gc
import hmac
import logging
import signal
import socket
import sys
import time
import traceback
import uuid
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import prometheus_client
from aiohttp import web

from kjit import _core
from kjit._server import PATIENCE, Json, Refusal, Settings, answers, bodies
from kjit._server.jobs import Jobs, gathered, log
from kjit._server.log import Handler as LogHandler
from kjit._server.metrics import Metrics, Timer
from kjit._server.routes import chat, completions, messages, responses, tokens
from kjit._server.vocabulary import Prepared, Vocabulary

T = TypeVar("T")
Kind = TypeVar("Kind", bound=bodies.Addressed)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_CLIENT_LEFT = 499
_PART_CHARACTERS = 1 << 16  # of an answer, that are written at once

# Seconds after a signal: for a body to arrive, and for requests to end before torchrun kills, which is at 30.
_LAST_BODY = 5
_LAST_TOKEN = 20


_GENERATING: dict[str, tuple[type[bodies.Body], type[answers.Form[Any]]]] = {
    "/v1/completions": (completions.CompletionBody, completions.CompletionForm),
    "/v1/chat/completions": (chat.ChatBody, chat.ChatForm),
    "/v1/responses": (responses.ResponsesBody, responses.ResponsesForm),
    "/v1/messages": (messages.MessagesBody, messages.MessagesForm),
}
Tokenizing = messages.CountBody | tokens.TokenizeBody | tokens.DetokenizeBody
_TOKENIZING: dict[str, type[Tokenizing]] = {
    "/v1/messages/count_tokens": messages.CountBody,
    "/tokenize": tokens.TokenizeBody,
    "/detokenize": tokens.DetokenizeBody,
}


class _Record:
    """What a request's line in the log is made of."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.timer: Timer | None = None
        self.status: int | None = None  # of an error that came within a stream


_RECORD = "kjit.record"


def _events(events: Iterable[Json]) -> bytes:
    """With none it is a comment, so that a client hears something while a long call is held back."""
    lines = (
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {answers.dumps(event)}\n\n"
        for event in events
    )
    return "".join(lines).encode() or b":\n"


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        # Its frames hold the body and its text, which would otherwise wait for a collection.
        traceback.clear_frames(error.__traceback__)
        error.__context__ = None
        return error.with_traceback(None)
    if isinstance(error, web.HTTPException):
        return Refusal(error.reason, status=error.status)
    if isinstance(error, web.RequestPayloadError):
        return Refusal(f"the body cannot be read: {error}")
    log.error("a request failed: %s", error, exc_info=not isinstance(error, _core.Error))
    return Refusal(str(error) if isinstance(error, _core.Error) else "the server failed", status=500)


def _stopping() -> Refusal:
    return Refusal("the server is stopping", status=503)


async def _read(request: web.Request) -> bytearray:
    data = bytearray()
    while max(request.content_length or 0, len(data)) <= bodies.MOST_BYTES:
        if not (part := await request.content.readany()):
            return data
        data += part
    raise Refusal(f"the body may have {bodies.MOST_BYTES} bytes", status=413)


class Routes:
    def __init__(self, settings: Settings, jobs: Jobs) -> None:
        self._name, self._key, self._jobs = settings.name, settings.api_key, jobs
        self._metrics = Metrics(jobs.scheduler)
        self._is_stopping = False
        self._too_late: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._model = {
            "id": self._name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kjit",
            "max_model_len": jobs.scheduler.max_context,
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._show_metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._one_model)
        for path, (body, form) in _GENERATING.items():
            app.router.add_post(path, partial(self._generate, body, form))
        for path, kind in _TOKENIZING.items():
            app.router.add_post(path, partial(self._tokenize, kind))
        app.on_response_prepare.append(self._name_request)
        return app

    async def drain(self, most_seconds: float | None) -> None:
        """Takes no more requests, and waits for those that it has."""
        self._is_stopping = True
        loop = asyncio.get_running_loop()
        loop.call_later(_LAST_BODY, self._too_late.set_result, None)
        start = time.monotonic()
        while not self._jobs.is_idle():
            if most_seconds is not None and time.monotonic() - start > most_seconds:
                return self._jobs.fail_all(_stopping())
            await asyncio.sleep(0.01)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = request.match_info.handler in (self._health, self._show_metrics)
        status = _CLIENT_LEFT
        request[_RECORD] = _Record()
        try:
            if not is_open:
                self._require_key(request)
            if self._is_stopping:
                raise _stopping()
            response = await handler(request)
            status = response.status
        except ConnectionError:
            response = web.Response(status=_CLIENT_LEFT)
        except Exception as error:
            refusal = _refusal_for(error)
            status = refusal.status
            headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
            error_of = messages.error_of if request.path.startswith("/v1/messages") else answers.error_of
            response = web.json_response(error_of(refusal), status=status, headers=headers)
        finally:
            if not is_open:
                self._count(request, status)
        return response

    def _count(self, request: web.Request, status: int) -> None:
        """The line has nothing that the client wrote."""
        record, resource = request[_RECORD], request.match_info.route.resource
        self._metrics.answers.labels(status := record.status or status).inc()
        told = record.timer.stop() if record.timer else ""
        log.info(
            "request %s: %s %d%s", record.id, resource.canonical if resource else "no route", status, told
        )

    @staticmethod
    async def _name_request(request: web.Request, response: web.StreamResponse) -> None:
        if record := request.get(_RECORD):
            response.headers["X-Request-Id"] = response.headers["Request-Id"] = record.id

    def _require_key(self, request: web.Request) -> None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        given = [request.headers.get("X-Api-Key", ""), bearer if scheme.lower() == "bearer" else ""]
        if self._key is None or any(
            each.isascii() and hmac.compare_digest(each.strip(), self._key) for each in given
        ):
            return
        raise Refusal("the API key is missing or wrong", status=401, code="invalid_api_key")

    async def _health(self, _: web.Request) -> web.Response:
        try:
            self._jobs.scheduler.counts()
        except _core.Error as error:
            raise Refusal(str(error), status=503) from None
        return web.json_response({"status": "ok"})

    async def _show_metrics(self, _: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, request: web.Request) -> web.Response:
        self._jobs.require_model(request.match_info["name"])
        return web.json_response(self._model)

    async def _with_body(self, request: web.Request, kind: type[Kind], work: Callable[[Kind], T]) -> T:
        data = await self._read_in_time(request)

        def parse_and_work() -> T:
            body = bodies.parse(kind, data)
            data.clear()
            self._jobs.require_model(body.model)
            return work(body)

        return await self._jobs.off_the_loop(len(data), parse_and_work)

    async def _tokenize(self, kind: type[Tokenizing], request: web.Request) -> web.StreamResponse:
        def answer(body: Tokenizing) -> Json:
            return body.answer(self._jobs.vocabulary, self._jobs.scheduler.max_context)

        with self._jobs.open():
            return await self._write(request, await self._with_body(request, kind, answer))

    async def _generate(
        self, kind: type[bodies.Body], form_kind: type[answers.Form[Any]], request: web.Request
    ) -> web.StreamResponse:
        def prepare(body: bodies.Body) -> tuple[bodies.Body, Prepared]:
            return body, self._jobs.prepare(body.query())

        with self._jobs.open() as job:
            timer = request[_RECORD].timer = Timer(self._metrics, job)
            body, prepared = await self._with_body(request, kind, prepare)
            await self._jobs.start(job, prepared)
            form = form_kind(job, body, request[_RECORD].id)
            if body.stream:
                return await self._stream(request, form, timer)
            return await self._write(
                request, form.whole(await gathered(job, self._jobs.follow(job, timer.tick)))
            )

    async def _read_in_time(self, request: web.Request) -> bytearray:
        if request.content.is_eof():
            return await _read(request)
        reading = asyncio.create_task(_read(request))
        try:
            either: list[asyncio.Future[Any]] = [reading, self._too_late]
            await asyncio.wait(either, timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                return reading.result()
        finally:
            reading.cancel()
        raise (
            _stopping()
            if self._is_stopping
            else Refusal(f"the body did not come within {PATIENCE} s", status=408)
        )

    async def _write(self, request: web.Request, answer: Json) -> web.StreamResponse:
        """With log-probabilities it may have many megabytes, so it is written as it is made."""
        response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
        text = ""
        for part in answers.parts_of(answer):
            if len(text := text + part) > _PART_CHARACTERS:
                await response.prepare(request)
                await response.write(text.encode())
                await self._jobs.pacer.pause()
                text = ""
        if not response.prepared:
            response.content_length = len(text)
        await response.prepare(request)
        await response.write_eof(text.encode())
        return response

    async def _stream(
        self, request: web.Request, form: answers.Form[Any], timer: Timer
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        await response.prepare(request)
        try:
            if opening := form.opening():
                await response.write(_events(opening))
            async for news in self._jobs.follow(form.job, timer.tick):
                await response.write(_events(form.events(news)))
            last = list(form.closing())
        except ConnectionError:
            raise
        except Exception as error:
            refusal = _refusal_for(error)
            request[_RECORD].status, last = refusal.status, [form.failure(refusal)]
        await response.write_eof((_events(last) if last else b"") + form.after_events)
        return response


async def _first_signal() -> None:
    """A second one then ends the process at once."""
    loop, heard, endings = asyncio.get_running_loop(), asyncio.Event(), (signal.SIGTERM, signal.SIGINT)
    for ending in endings:
        loop.add_signal_handler(ending, heard.set)
    await heard.wait()
    for ending in endings:
        loop.remove_signal_handler(ending)
        signal.signal(ending, signal.SIG_DFL)


async def serve(
    settings: Settings,
    scheduler: _core.Scheduler,
    vocabulary: Vocabulary,
    listener: socket.socket,
) -> None:
    logging.basicConfig(format="%(message)s", handlers=[LogHandler()])
    log.setLevel(logging.INFO)
    routes = Routes(settings, Jobs(settings, scheduler, vocabulary))
    gc.freeze()  # or a collection would stop every stream to walk the tokenizer
    sys.setswitchinterval(0.001)  # the loop needs the GIL back after each system call
    runner = web.AppRunner(
        routes.application(),
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=2 * PATIENCE,
        shutdown_timeout=2,
    )
    ending = asyncio.create_task(_first_signal())
    await runner.setup()
    site = web.SockSite(runner, listener, backlog=socket.SOMAXCONN)
    await site.start()
    log.info(
        "serving %s on %s: up to %d requests at once, of up to %d tokens, in a cache of %d; engine: %s",
        settings.name,
        site.name,
        scheduler.sequences,
        scheduler.max_context,
        scheduler.tokens,
        scheduler.engine,
    )
    try:
        while not (await asyncio.wait([ending], timeout=1 if settings.split else None))[0]:
            scheduler.counts()  # raises once a rank has died
        log.info("stopping once the running requests have ended")
        await site.stop()
        await routes.drain(_LAST_TOKEN if settings.split else None)
    finally:
        await runner.cleanup()
