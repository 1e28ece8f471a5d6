"""The routes, and the server's life."""

import asyncio
import hmac
import json
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from aiohttp import web

from kjit import _core
from kjit._server import PATIENCE, answers, bodies
from kjit._server.bodies import ChatBody, CompletionBody, Refusal
from kjit._server.choices import News
from kjit._server.jobs import Job, Jobs, likeliest_wanted, log

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_CLIENT_LEFT = 499


def _event(data: answers.Json) -> bytes:
    return b"data: %s\n\n" % json.dumps(data).encode()


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, web.HTTPException):
        return Refusal(error.reason, status=error.status)
    if isinstance(error, web.RequestPayloadError):
        return Refusal(f"the body cannot be read: {error}")
    log.error("a request failed: %s", error, exc_info=not isinstance(error, _core.Error))
    return Refusal(str(error) if isinstance(error, _core.Error) else "the server failed", status=500)


async def _read(request: web.Request) -> bytes:
    too_large = Refusal(f"the body may have {bodies.MOST_BYTES} bytes", status=413)
    if (request.content_length or 0) > bodies.MOST_BYTES:
        raise too_large
    try:
        return await asyncio.wait_for(request.read(), PATIENCE)
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except asyncio.TimeoutError:
        raise Refusal(f"the body did not come within {PATIENCE} s", status=408) from None


class Routes:
    def __init__(self, settings: _core.ServerSettings, jobs: Jobs) -> None:
        self._name, self._key, self._jobs = settings.name, settings.api_key, jobs
        self._model = {
            "id": self._name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kjit",
            "max_model_len": jobs.scheduler.max_context,
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=bodies.MOST_BYTES + 1)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._one_model)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._chat)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = request.match_info.handler in (self._health, self._metrics)
        status = _CLIENT_LEFT
        try:
            if not is_open:
                self._require_key(request.headers.get("Authorization", ""))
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

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise Refusal(f"this server has only {self._name!r}", "model", 404, "model_not_found")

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
        self._require_model(request.match_info["name"])
        return web.json_response(self._model)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody, answers.CompletionForm)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatBody, answers.ChatForm)

    async def _answer(
        self, request: web.Request, kind: type[ChatBody | CompletionBody], form_kind: type[answers.Form]
    ) -> web.StreamResponse:
        with self._jobs.open() as job:
            body: ChatBody | CompletionBody = bodies.parse(kind, await _read(request))
            self._require_model(body.model)
            if body.stream_options and not body.stream:
                raise Refusal("it needs stream to be true", "stream_options")
            form = form_kind(self._name, self._jobs.vocabulary, likeliest_wanted(body) is not None)
            await self._jobs.start(job, body)
            if not body.stream:
                return await self._gather(job, form)
            return await self._stream(
                request, job, form, bool(body.stream_options and body.stream_options.include_usage)
            )

    async def _gather(self, job: Job, form: answers.Form) -> web.Response:
        wholes = [News(choice.index) for choice in job.choices]
        async for news in self._jobs.follow(job):
            for part in news:
                whole = wholes[part.index]
                whole.text += part.text
                whole.scored += part.scored
                whole.finish_reason = part.finish_reason
        return web.json_response(form.whole(wholes) | {"usage": answers.usage(job.prompts, job.choices)})

    async def _stream(
        self, request: web.Request, job: Job, form: answers.Form, with_usage: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        await response.prepare(request)
        try:
            async for news in self._jobs.follow(job):
                await response.write(b"".join(_event(form.chunk(part)) for part in news))
            if with_usage:
                await response.write(
                    _event(form.chunk() | {"usage": answers.usage(job.prompts, job.choices)})
                )
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(_event(_refusal_for(error).body))
        await response.write(b"data: [DONE]\n\n")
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
    settings: _core.ServerSettings, scheduler: _core.Scheduler, tokenizer: Any, listener: socket.socket
) -> None:
    logging.basicConfig(format="kjit: %(message)s")
    log.setLevel(logging.INFO)
    routes = Routes(settings, Jobs(settings, scheduler, tokenizer))
    runner = web.AppRunner(
        routes.application(),
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=2 * PATIENCE,
        shutdown_timeout=24 * 3600,
    )
    ending = asyncio.create_task(_first_signal())
    await runner.setup()
    site = web.SockSite(runner, listener, backlog=socket.SOMAXCONN)
    await site.start()
    log.info(
        "serving %s on %s: up to %d requests at once, of up to %d tokens, in a cache of %d",
        settings.name,
        site.name,
        scheduler.sequences,
        scheduler.max_context,
        scheduler.tokens,
    )
    try:
        while not (await asyncio.wait([ending], timeout=1 if settings.split else None))[0]:
            scheduler.counts()  # raises once a rank has died
        log.info("stopping once the running requests have ended")
    finally:
        await runner.cleanup()
