"""An HTTP request's way through the scheduler."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from kjit import _core
from kjit._scheduler import filled
from kjit._server.bodies import Body, ChatBody, CompletionBody, Refusal
from kjit._server.choices import Choice, News
from kjit._server.metrics import Metrics
from kjit._server.vocabulary import Mask, Vocabulary
from kjit._text import Detokenizer

log = logging.getLogger("kjit")


@dataclass
class Job:
    tag: int
    arrival: float = field(default_factory=time.monotonic)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    places: int = 0
    prompts: list[list[int]] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)


def likeliest_wanted(body: ChatBody | CompletionBody) -> int | None:
    if isinstance(body, CompletionBody):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise Refusal("it needs logprobs to be true", "top_logprobs")
    return body.top_logprobs if body.logprobs else None


def _usual_draw(settings: _core.ServerSettings) -> dict[str, float]:
    temperature, top_k, top_p, unserved, samples = _core.sampling_defaults(settings.folder)
    if unserved:
        log.warning("these settings of generation_config.json are not applied: %s", ", ".join(unserved))
    if not samples:
        return {"temperature": 1, "top_k": 0, "top_p": 1}
    log.info(
        "by default, from generation_config.json: temperature %s, top_k %s, top_p %s",
        temperature,
        top_k,
        top_p,
    )
    return {"temperature": temperature, "top_k": top_k, "top_p": top_p}


class Jobs:
    def __init__(self, settings: _core.ServerSettings, scheduler: _core.Scheduler, tokenizer: Any) -> None:
        self.scheduler = scheduler
        self.vocabulary = Vocabulary(
            tokenizer, scheduler.vocabulary, scheduler.end_tokens, scheduler.max_context
        )
        self.metrics = Metrics(scheduler)
        self._usual_draw = _usual_draw(settings)
        self._places = self._free_places = scheduler.sequences + settings.max_queue
        self._tags = itertools.count()
        self._open: dict[int, Job] = {}
        self._bell = _core.Bell.make()
        asyncio.get_running_loop().add_reader(self._bell, self._wake)

    def _wake(self) -> None:
        for tag in self._bell.answer():
            if job := self._open.get(tag):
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
                choice.reply.cancel()

    def _take_places(self, job: Job, count: int) -> None:
        if count > self._places:
            raise Refusal(
                f"{count} choices are more than the {self._places} that this server takes at once", "n"
            )
        if count - job.places > self._free_places:
            message = f"the queue is full: this server takes {self._places} requests at once"
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self._free_places -= count - job.places
        job.places = count

    async def start(self, job: Job, body: ChatBody | CompletionBody) -> None:
        count = body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)
        self._take_places(job, count)
        job.prompts, masks = await asyncio.to_thread(self._prepare, body, count)
        for index, mask in enumerate(masks):
            prompt = job.prompts[index // body.n]
            request = filled(
                self._request(body, index % body.n),
                prompt=prompt,
                max_tokens=self._max_tokens(body, len(prompt)),
                log_probs=likeliest_wanted(body),
                mask=mask,
            )
            request.ring(self._bell, job.tag)
            detokenizer = Detokenizer(self.vocabulary.tokenizer, prompt)
            job.choices.append(Choice(index, self.scheduler.submit(request), detokenizer, body.stop))

    def _prepare(
        self, body: ChatBody | CompletionBody, count: int
    ) -> tuple[list[list[int]], list[Mask] | list[None]]:
        if isinstance(body, ChatBody):
            prompts = [self.vocabulary.encode_chat(body)]
        else:
            prompts = [
                self.vocabulary.encode(each, "prompt") if isinstance(each, str) else each
                for each in body.prompt
            ]
        for prompt in prompts:
            self._check(prompt, "messages" if isinstance(body, ChatBody) else "prompt")
        schema = body.response_format.schema_to_follow() if body.response_format else None
        if schema is not None and body.ignore_eos:
            raise Refusal("JSON ends with an end token, so it cannot go with response_format", "ignore_eos")
        return prompts, [None] * count if schema is None else self.vocabulary.masks(schema, count)

    def _check(self, prompt: list[int], name: str) -> None:
        size, most = self.scheduler.vocabulary, self.scheduler.max_context
        if len(prompt) >= most:
            message = f"{len(prompt)} tokens leave no room in a context of {most}"
            raise Refusal(message, name, code="context_length_exceeded")
        if not prompt or max(prompt) >= size:
            raise Refusal(f"expected some tokens, each below {size}", name)

    def _max_tokens(self, body: ChatBody | CompletionBody, prompt_size: int) -> int:
        room = self.scheduler.max_context - prompt_size
        name, wanted = "max_tokens", body.max_tokens
        if isinstance(body, ChatBody) and body.max_completion_tokens:
            if wanted not in (None, body.max_completion_tokens):
                raise Refusal("it differs from max_completion_tokens", name)
            name, wanted = "max_completion_tokens", body.max_completion_tokens
        if wanted is None:
            return room if isinstance(body, ChatBody) else min(16, room)
        if wanted > room:
            message = (
                f"{wanted} and a prompt of {prompt_size} do not fit a context of {self.scheduler.max_context}"
            )
            raise Refusal(message, name, code="context_length_exceeded")
        return wanted

    def _request(self, body: Body, sibling: int) -> _core.Request:
        given = {name: value for name in self._usual_draw if (value := getattr(body, name)) is not None}
        return filled(
            _core.Request(),
            **self._usual_draw | given,
            seed=None if body.seed is None else body.seed ^ sibling << 56,
            min_p=body.min_p,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            end_tokens=([] if body.ignore_eos else self.vocabulary.end_tokens) + body.stop_token_ids,
        )

    async def follow(self, job: Job) -> AsyncIterator[list[News]]:
        """What its choices have made since it was last asked, until all have ended."""
        going, timer, since = job.choices, self.metrics.first_token, job.arrival
        while going:
            await job.has_news.wait()
            job.has_news.clear()
            if news := [each for choice in going if (each := choice.poll())]:
                now = time.monotonic()
                timer.observe(now - since)
                going, timer, since = (
                    [each for each in going if not each.has_ended],
                    self.metrics.between_tokens,
                    now,
                )
                yield news
