"""A query's way through the scheduler."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kjit import _core
from kjit._sampling import filled
from kjit._server import Refusal, Settings, bodies, grammars
from kjit._server.choices import Choice, Decoding, News, joined
from kjit._server.constraints import Grammar
from kjit._server.pacing import Pacer
from kjit._server.query import Chat, Query
from kjit._server.stops import StopStrings
from kjit._server.vocabulary import Prepared, Vocabulary

T = TypeVar("T")

log = logging.getLogger("kjit")

_LARGE_BYTES = 1 << 18
_REST = 0.05  # seconds after a large body, in which the loop has the GIL to itself


class Usage(NamedTuple):
    """A prompt counts once, however many choices it has."""

    prompt: int
    generated: int
    reasoning: int
    cached: int | None  # if the client may know


@dataclass
class Job:
    tag: int
    model: str
    arrival: float = field(default_factory=time.monotonic)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    places: int = 0
    choices: list[Choice] = field(default_factory=list)
    siblings: int = 1  # choices of each prompt
    grammar: Grammar | None = None
    reports_cached: bool = False
    error: Refusal | None = None

    def usage(self) -> Usage:
        firsts = self.choices[:: self.siblings]
        return Usage(
            sum(len(choice.prompt) for choice in firsts),
            sum(len(choice.tokens) for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
            sum(choice.cached_tokens for choice in firsts) if self.reports_cached else None,
        )


async def gathered(job: Job, all_news: AsyncIterator[News]) -> list[News]:
    """Each choice's, as one."""
    wholes = [News(choice) for choice in job.choices]
    async for news in all_news:
        whole = wholes[news.choice.index]
        whole.parts += news.parts
        whole.tokens, whole.scored = range(news.tokens.stop), range(news.scored.stop)
        whole.finish_reason = news.finish_reason
    for whole in wholes:
        whole.parts = joined(whole.parts)
    return wholes


def _usual_settings(settings: Settings) -> tuple[dict[str, float], int | None]:
    """Of a draw, and the most tokens."""
    file = _core.SamplingDefaults.load(settings.folder)
    if file.unserved:
        log.warning("these settings of generation_config.json are not applied: %s", ", ".join(file.unserved))
    try:
        usual = bodies.validated(bodies.Limited, file.options | {"max_tokens": file.max_new_tokens})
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
        self.scheduler, self.vocabulary, self._settings = scheduler, vocabulary, settings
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
        job = Job(next(self._tags), self._settings.name)
        self._take_places(job, 1)
        self._open[job.tag] = job
        try:
            yield job
        finally:
            self._free_places += self._open.pop(job.tag).places
            for choice in job.choices:
                choice.cancel()

    def _take_places(self, job: Job, count: int) -> None:
        if count - job.places > self._free_places:
            message = f"the queue is full: this server takes {self._places} requests at once"
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self._free_places -= count - job.places
        job.places = count

    def require_model(self, name: str | None) -> None:
        if name not in (None, self._settings.name):
            raise Refusal(f"this server has only {self._settings.name!r}", "model", 404, "model_not_found")

    async def off_the_loop(self, body_bytes: int, work: Callable[[], T]) -> T:
        lane = self._large_lane if body_bytes > _LARGE_BYTES else self._usual_lane
        working = lane.submit(work)
        if lane is self._large_lane:
            lane.submit(time.sleep, _REST)
        return await asyncio.wrap_future(working)

    def prepare(self, query: Query) -> Prepared:
        """Any thread may do this. It refuses all that it can before anything runs."""
        if (count := query.n * (1 if isinstance(query.source, Chat) else len(query.source))) > self._places:
            raise Refusal(
                f"{count} choices are more than the {self._places} that this server takes at once", "n"
            )
        if max(query.logit_bias, default=0) >= self.scheduler.vocabulary:
            raise Refusal(f"expected token ids below {self.scheduler.vocabulary}", "logit_bias")
        prepared = self.vocabulary.prepare(query, self.scheduler.max_context)
        for name in ("ignore_eos", "min_tokens"):
            if prepared.grammar and getattr(query, name):
                raise Refusal(f"{prepared.grammar.field} decides where the answer ends", name)
        for prompt in prepared.prompts:
            self._require_fit(prompt, query.source_field)
            if query.min_tokens > (most := self._max_tokens(query, len(prompt))):
                raise Refusal(f"it is more than the {most} tokens that the answer may have", "min_tokens")
        return prepared

    async def start(self, job: Job, prepared: Prepared) -> None:
        query, prompts, job.grammar, make_reader = prepared
        self._take_places(job, query.n * len(prompts))
        job.siblings, job.reports_cached = query.n, self._settings.report_cached_tokens or bool(query.scope)
        matcher = await self.vocabulary.grammars.matcher(job.grammar) if job.grammar else None
        pieces = self.vocabulary.pieces
        hidden = self.vocabulary.without_markers if matcher or make_reader else pieces.special
        hidden = hidden if query.skip_special_tokens else {}
        stop = StopStrings(query.stop, hidden)
        for index in range(job.places):
            number, sibling = divmod(index, query.n)
            request = self._request(query, prompts[number], sibling)
            reply = self._submit(job, request, matcher) if request else None
            is_text = isinstance(query.source, list) and isinstance(query.source[number], str)
            decoding = Decoding(pieces, hidden, stop, len(self.vocabulary.start_tokens) * is_text)
            reader = make_reader() if make_reader else None
            job.choices.append(Choice(index, query, prompts[number], reply, decoding, reader))
            if job.places > 1:
                await self.pacer.pause()
        if query.max_tokens == 0:
            job.has_news.set()

    def _submit(self, job: Job, request: _core.Request, matcher: _core.Matcher | None) -> _core.Reply:
        if matcher:
            request.follow(matcher)
        request.ring(self._bell, job.tag)
        try:
            return self.scheduler.submit(request)
        except _core.InvalidArgument as error:
            raise Refusal(str(error)) from None

    def _require_fit(self, prompt: list[int], name: str) -> None:
        size, most = self.scheduler.vocabulary, self.scheduler.max_context
        if len(prompt) >= most:
            message = f"{len(prompt)} tokens leave no room in a context of {most}"
            raise Refusal(message, name, code="context_length_exceeded")
        if not prompt or max(prompt) >= size:
            raise Refusal(f"expected some tokens, each below {size}", name)

    def _max_tokens(self, query: Query, prompt_size: int) -> int:
        room, wanted = self.scheduler.max_context - prompt_size, query.max_tokens
        if wanted is None:
            usual = self._usual_max_tokens or (room if isinstance(query.source, Chat) else 16)
            return min(max(usual, query.min_tokens), room)
        if wanted > room and query.max_tokens_field:
            message = (
                f"{wanted} and a prompt of {prompt_size} do not fit a context of {self.scheduler.max_context}"
            )
            raise Refusal(message, query.max_tokens_field, code="context_length_exceeded")
        return min(wanted, room)

    def _request(self, query: Query, prompt: list[int], sibling: int) -> _core.Request | None:
        prompt_log_probs = query.likeliest if query.echo else None
        if query.max_tokens == 0 and prompt_log_probs is None:
            return None
        draw = self._usual_draw | query.draw
        if draw.get("top_p") == 0:  # which leaves the likeliest token alone
            draw |= {"top_p": 1, "top_k": 1}
        return filled(
            _core.Request(),
            **draw,
            prompt=prompt,
            max_tokens=max(self._max_tokens(query, len(prompt)), 1),
            min_tokens=query.min_tokens,
            logit_bias=query.logit_bias,
            log_probs=query.likeliest,
            prompt_log_probs=prompt_log_probs,
            seed=None if query.seed is None else query.seed ^ sibling << 56,
            end_tokens=([] if query.ignore_eos else self.vocabulary.end_tokens) + query.stop_token_ids,
            cache_salt=query.scope,
        )

    async def follow(self, job: Job, on_round: Callable[[], None] = lambda: None) -> AsyncIterator[News]:
        """What its choices have made since it was last asked, until all have ended."""
        going = job.choices
        while going:
            await job.has_news.wait()
            job.has_news.clear()
            if job.error:
                raise job.error
            is_first = True
            for choice in going:
                if news := _poll(job, choice):
                    if is_first:
                        on_round()
                    is_first = False
                    yield news
                    if len(going) > 1 or choice.has_unread():
                        await self.pacer.pause()
            going = [choice for choice in going if not choice.finish_reason]
            if any(choice.has_unread() for choice in going):
                job.has_news.set()


def _poll(job: Job, choice: Choice) -> News | None:
    try:
        return choice.poll()
    except _core.InvalidArgument as error:
        if job.grammar:
            raise grammars.refusal(f"after it had begun, {error}", job.grammar) from None
        raise
