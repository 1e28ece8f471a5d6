"""An HTTP request's way through the scheduler."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from kjit import _core
from kjit._detokenizer import Detokenizer
from kjit._sampling import filled
from kjit._server import Settings, bodies, schemas
from kjit._server.bodies import Body, ChatBody, CompletionBody, Refusal
from kjit._server.choices import Choice, News, Scores, StopStrings
from kjit._server.metrics import Metrics
from kjit._server.pacing import Pacer
from kjit._server.vocabulary import Vocabulary

log = logging.getLogger("kjit")

_LARGE_BYTES = 1 << 18
_REST = 0.05  # seconds after a large body, in which the loop has the GIL to itself


@dataclass
class Job:
    tag: int
    arrival: float = field(default_factory=time.monotonic)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    places: int = 0
    prompts: list[list[int]] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    reports_cached: bool = False
    error: Refusal | None = None


class Prepared(NamedTuple):
    body: ChatBody | CompletionBody
    prompts: list[list[int]]
    schema: schemas.Checked | None


def _usual_settings(settings: Settings) -> tuple[dict[str, float], int | None]:
    """Of a draw, and the most tokens."""
    file = _core.SamplingDefaults.load(settings.folder)
    if file.unserved:
        log.warning("these settings of generation_config.json are not applied: %s", ", ".join(file.unserved))
    try:
        usual = bodies.validated(Body, file.options | {"max_tokens": file.max_new_tokens})
    except Refusal as error:
        raise _core.InvalidArgument(f"generation_config.json: {error}") from None
    if shown := usual.model_dump(exclude_unset=True):
        log.info(
            "by default, from generation_config.json: %s",
            ", ".join(f"{key} {value}" for key, value in shown.items()),
        )
    return {"temperature": 1} | usual.draw(), usual.max_tokens


class Jobs:
    def __init__(self, settings: Settings, scheduler: _core.Scheduler, vocabulary: Vocabulary) -> None:
        self.scheduler, self._settings, self._vocabulary = scheduler, settings, vocabulary
        self.metrics = Metrics(scheduler)
        self.pacer = Pacer()
        self._usual_draw, self._usual_max_tokens = _usual_settings(settings)
        self._places = self._free_places = scheduler.sequences + settings.max_queue
        self._tags = itertools.count()
        self._open: dict[int, Job] = {}
        # Large bodies take turns, which bounds their memory and keeps them out of the others' way.
        self._usual_lane, self._large_lane = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
        self._bell = _core.Bell.make()
        asyncio.get_running_loop().add_reader(self._bell, self._wake)

    def _wake(self) -> None:
        for tag in self._bell.answer():
            if job := self._open.get(tag):
                job.has_news.set()

    def is_idle(self) -> bool:
        return not self._open

    def fail_all(self, error: Refusal) -> None:
        for job in self._open.values():
            job.error = error
            job.has_news.set()

    @contextmanager
    def open(self) -> Iterator[Job]:
        """It has a place from before its body is read, so the limit bounds that memory too."""
        job = Job(next(self._tags))
        self._take_places(job, 1)
        self._open[job.tag] = job
        try:
            yield job
        finally:
            self._free_places += self._open.pop(job.tag).places
            for choice in job.choices:
                choice.cancel()
            if job.reports_cached:
                self.metrics.cached_tokens.inc(sum(choice.cached_tokens for choice in job.choices))

    def _take_places(self, job: Job, count: int) -> None:
        if count - job.places > self._free_places:
            message = f"the queue is full: this server takes {self._places} requests at once"
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self._free_places -= count - job.places
        job.places = count

    def require_model(self, name: str | None) -> None:
        if name not in (None, self._settings.name):
            raise Refusal(f"this server has only {self._settings.name!r}", "model", 404, "model_not_found")

    async def start(self, job: Job, kind: type[ChatBody | CompletionBody], data: bytearray) -> Body:
        """It empties `data`."""
        lane = self._large_lane if len(data) > _LARGE_BYTES else self._usual_lane
        preparing = lane.submit(self._prepare, kind, data)
        if lane is self._large_lane:
            lane.submit(time.sleep, _REST)
        body, job.prompts, schema = await asyncio.wrap_future(preparing)
        count = body.n * len(job.prompts)
        self._take_places(job, count)
        job.reports_cached = self._settings.report_cached_tokens or bool(body.scope())
        most_tokens = [self._max_tokens(body, len(prompt)) for prompt in job.prompts]
        masks = [None] * count if schema is None else await self._vocabulary.grammars.masks(schema, count)
        pieces, likeliest = self._vocabulary.pieces, body.likeliest_wanted()
        stop = StopStrings(body.stop, pieces.special)
        for index, mask in enumerate(masks):
            prompt, max_tokens = job.prompts[index // body.n], most_tokens[index // body.n]
            request = self._request(body, index % body.n)
            filled(request, prompt=prompt, max_tokens=max_tokens, log_probs=likeliest, mask=mask)
            request.ring(self._bell, job.tag)
            try:
                reply = self.scheduler.submit(request) if max_tokens else None
            except _core.InvalidArgument as error:
                raise Refusal(str(error)) from None
            detokenizer = Detokenizer(pieces, [] if isinstance(body, ChatBody) else prompt)
            scores = None if likeliest is None else Scores(pieces, likeliest)
            job.choices.append(Choice(index, reply, detokenizer, stop, scores, mask))
            if count > 1:
                await self.pacer.pause()
        if 0 in most_tokens:
            job.has_news.set()
        return body

    def _prepare(self, kind: type[ChatBody | CompletionBody], data: bytearray) -> Prepared:
        body: ChatBody | CompletionBody = bodies.parse(kind, data)
        data.clear()
        self.require_model(body.model)
        body.require_consistent()
        if (count := body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)) > self._places:
            raise Refusal(
                f"{count} choices are more than the {self._places} that this server takes at once", "n"
            )
        schema = body.response_format.schema_to_follow() if body.response_format else None
        if schema is not None and body.ignore_eos:
            raise Refusal("JSON ends with an end token, so it cannot go with response_format", "ignore_eos")
        most = self.scheduler.max_context
        if isinstance(body, ChatBody):
            prompts = [self._checked(self._vocabulary.encode_chat(body, most), "messages")]
        else:
            prompts = [
                self._checked(
                    self._vocabulary.encode(each, most) if isinstance(each, str) else each, "prompt"
                )
                for each in body.prompt
            ]
        return Prepared(body, prompts, None if schema is None else schemas.checked(schema))

    def _checked(self, prompt: list[int], name: str) -> list[int]:
        size, most = self.scheduler.vocabulary, self.scheduler.max_context
        if len(prompt) >= most:
            message = f"{len(prompt)} tokens leave no room in a context of {most}"
            raise Refusal(message, name, code="context_length_exceeded")
        if not prompt or max(prompt) >= size:
            raise Refusal(f"expected some tokens, each below {size}", name)
        return prompt

    def _max_tokens(self, body: ChatBody | CompletionBody, prompt_size: int) -> int:
        room = self.scheduler.max_context - prompt_size
        name, wanted = "max_tokens", body.max_tokens
        if isinstance(body, ChatBody) and body.max_completion_tokens:
            name, wanted = "max_completion_tokens", body.max_completion_tokens
        if wanted is None:
            return min(self._usual_max_tokens or (room if isinstance(body, ChatBody) else 16), room)
        if wanted > room:
            message = (
                f"{wanted} and a prompt of {prompt_size} do not fit a context of {self.scheduler.max_context}"
            )
            raise Refusal(message, name, code="context_length_exceeded")
        return wanted

    def _request(self, body: Body, sibling: int) -> _core.Request:
        draw = self._usual_draw | body.draw()
        if draw.get("top_p") == 0:  # which leaves the likeliest token alone
            draw |= {"top_p": 1, "top_k": 1}
        return filled(
            _core.Request(),
            **draw,
            seed=None if body.seed is None else body.seed ^ sibling << 56,
            end_tokens=([] if body.ignore_eos else self._vocabulary.end_tokens) + body.stop_token_ids,
            cache_salt=body.scope(),
        )

    async def follow(self, job: Job) -> AsyncIterator[News]:
        """What its choices have made since it was last asked, until all have ended."""
        going, timer, since = job.choices, self.metrics.first_token, job.arrival
        while going:
            await job.has_news.wait()
            job.has_news.clear()
            if job.error:
                raise job.error
            now, any_news = time.monotonic(), False
            for choice in going:
                if news := choice.poll():
                    any_news = True
                    yield news
                    if len(going) > 1 or choice.has_unread():
                        await self.pacer.pause()
            going = [choice for choice in going if not choice.has_ended]
            if any(choice.has_unread() for choice in going):
                job.has_news.set()
            if any_news:
                timer.observe(now - since)
                timer, since = self.metrics.between_tokens, now
