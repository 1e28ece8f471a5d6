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
from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from aiohttp import web

from kjit import _core
from kjit._server import PATIENCE, Settings, answers, bodies
from kjit._server.bodies import ChatBody, CompletionBody, Refusal
from kjit._server.choices import News
from kjit._server.jobs import Job, Jobs, log
from kjit._server.vocabulary import Vocabulary

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_CLIENT_LEFT = 499
_PART_CHARACTERS = 1 << 16  # of an answer, that are written at once

# Seconds after a signal: for a body to arrive, and for requests to end before torchrun kills, which is at 30.
_LAST_BODY = 5
_LAST_TOKEN = 20


def _event(data: answers.Json) -> bytes:
    return b"data: %s\n\n" % answers.dumps(data).encode()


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


def _usage(job: Job) -> answers.Json:
    return {"usage": answers.usage(job.prompts, job.choices, job.reports_cached)}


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
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._one_model)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._chat)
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
        is_open = request.match_info.handler in (self._health, self._metrics)
        status = _CLIENT_LEFT
        try:
            if not is_open:
                self._require_key(request.headers.get("Authorization", ""))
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
            response = web.json_response(refusal.body, status=status, headers=headers)
        finally:
            if not is_open:
                self._jobs.metrics.answers.labels(status).inc()
        return response

    def _require_key(self, header: str) -> None:
        scheme, _, given = header.partition(" ")
        if self._key is None or (
            scheme.lower() == "bearer" and given.isascii() and hmac.compare_digest(given.strip(), self._key)
        ):
            return
        raise Refusal("the API key is missing or wrong", status=401, code="invalid_api_key")

    async def _health(self, _: web.Request) -> web.Response:
        try:
            self._jobs.scheduler.counts()
        except _core.Error as error:
            raise Refusal(str(error), status=503) from None
        return web.json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._jobs.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, request: web.Request) -> web.Response:
        self._jobs.require_model(request.match_info["name"])
        return web.json_response(self._model)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody, answers.CompletionForm)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatBody, answers.ChatForm)

    async def _answer(
        self, request: web.Request, kind: type[ChatBody | CompletionBody], form_kind: type[answers.Form]
    ) -> web.StreamResponse:
        with self._jobs.open() as job:
            body = await self._jobs.start(job, kind, await self._read_in_time(request))
            form = form_kind(self._name)
            if not body.stream:
                return await self._write(request, await self._gather(job, form))
            return await self._stream(
                request, job, form, bool(body.stream_options and body.stream_options.include_usage)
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

    async def _gather(self, job: Job, form: answers.Form) -> answers.Json:
        wholes = [News(choice) for choice in job.choices]
        texts: list[list[str]] = [[] for _ in wholes]
        async for news in self._jobs.follow(job):
            texts[news.choice.index].append(news.text)
            whole = wholes[news.choice.index]
            whole.scored, whole.finish_reason = range(news.scored.stop), news.finish_reason
        for whole, text in zip(wholes, texts, strict=True):
            whole.text = "".join(text)
        return form.whole(wholes) | _usage(job)

    async def _write(self, request: web.Request, answer: answers.Json) -> web.StreamResponse:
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
        self, request: web.Request, job: Job, form: answers.Form, with_usage: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        await response.prepare(request)
        try:
            async for news in self._jobs.follow(job):
                await response.write(_event(form.chunk(news)))
            if with_usage:
                await response.write(_event(form.chunk() | _usage(job)))
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(_event(_refusal_for(error).body))
        await response.write_eof(b"data: [DONE]\n\n")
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
    logging.basicConfig(format="kjit: %(message)s")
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
