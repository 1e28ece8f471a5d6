"""Text in and text out, through the server's own layer, with no HTTP."""

import asyncio
import json
import threading
import weakref
from collections.abc import Coroutine, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kjit import _compiler, _core, _hub, _text
from kjit._sampling import LogProbs
from kjit._scheduler import Scheduler
from kjit._server import Json, Refusal, Settings
from kjit._server.query import Reasoning

if TYPE_CHECKING:
    from kjit._server.choices import News
    from kjit._server.vocabulary import Prepared

T = TypeVar("T")


@dataclass(frozen=True)
class Answer:
    """`finish_reason` is "stop", "length" or "tool_calls". `tokens` has an end token too."""

    text: str
    reasoning: str
    tool_calls: list[Json]  # each with an "id", a "name" and a dict of "arguments"
    finish_reason: str
    prompt_tokens: list[int]
    tokens: list[int]
    log_probs: list[LogProbs]  # if `logprobs` asked; after an `echo`, from the prompt's second token on

    @property
    def message(self) -> Json:
        """To go on with the chat."""
        calls = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text, "reasoning": self.reasoning, "tool_calls": calls}


def _answer(news: "News") -> Answer:
    choice = news.choice
    log_probs = [
        LogProbs(own.log_prob, [(other.token, other.log_prob or 0.0) for other in likeliest])
        for _, own, likeliest in (choice.scores.read(news.scored) if choice.scores else ())
        if own.log_prob is not None
    ]
    calls = [
        {"id": call.id, "name": call.name, "arguments": json.loads(call.arguments)} for call in news.calls()
    ]
    reason = str(news.finish_reason)
    return Answer(
        news.text(), news.text(Reasoning), calls, reason, choice.prompt, list(choice.tokens), log_probs
    )


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    loop.run_until_complete(asyncio.gather(*asyncio.all_tasks(loop), return_exceptions=True))
    loop.close()


class LLM:
    """A model with its tokenizer and chat template. Any thread may use it.

    The model is a folder or a hub name. `chat_template` is Jinja's text, in place of the model's own. Other
    options are those of its `scheduler`.
    """

    def __init__(
        self,
        model: _compiler.Path,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        allow_special_tokens: bool = False,
        **options: Any,
    ) -> None:
        for package in ("transformers", "pydantic", "llguidance", "tqdm"):
            _hub.require(package)
        from kjit._server.jobs import Jobs
        from kjit._server.vocabulary import Vocabulary

        folder = Path(_hub.model_folder(model, revision=revision))
        self.tokenizer = _text.use_chat_template(_text.require_tokenizer(folder), chat_template)
        self.scheduler = scheduler = Scheduler(folder, **options)
        settings = Settings(
            folder,
            str(model),
            1 << 40,
            scheduler.vocabulary,
            scheduler.end_tokens,
            allow_special_tokens,
            True,
        )
        vocabulary = Vocabulary(self.tokenizer, settings)

        async def make_jobs() -> Jobs:
            return Jobs(settings, scheduler._native, vocabulary)

        # It has a loop of its own, since a notebook's is busy running the call.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=[self._loop], daemon=True).start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        self._jobs: Jobs = self._wait(make_jobs())

    def generate(
        self, prompts: str | Iterable[str | list[int]], *, progress: bool = True, **options: Any
    ) -> list[Answer]:
        """Continues a text, or each of some texts or lists of tokens. The options are /v1/completions'.

        The answers are in order, with the `n` of a prompt together.
        """
        from kjit._server.routes.completions import CompletionBody

        each = [prompts] if isinstance(prompts, str) else prompts
        return self._answer(CompletionBody, [options | {"prompt": [prompt]} for prompt in each], progress)

    def chat(
        self, messages: Iterable[Json] | Iterable[list[Json]], *, progress: bool = True, **options: Any
    ) -> list[Answer]:
        """Answers a chat, or each of some. The options are /v1/chat/completions'."""
        from kjit._server.routes.chat import ChatBody

        given = list(messages)
        chats = [given] if given and isinstance(given[0], dict) else given
        return self._answer(ChatBody, [options | {"messages": chat} for chat in chats], progress)

    def close(self) -> None:
        """Frees the model. So does leaving a `with`, or letting go of it."""
        self.scheduler.close()
        self._stop()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._stop.alive:
            work.close()
            raise _core.InvalidArgument("this LLM is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _answer(self, kind: Any, all_options: list[Json], progress: bool) -> list[Answer]:
        from kjit._server.bodies import validated

        prepared = []
        try:
            for index, options in enumerate(all_options):
                try:
                    prepared.append(self._jobs.prepare(validated(kind, options).query()))
                except Refusal as error:
                    raise Refusal(f"request {index}: {error}") from None
            return [
                _answer(news) for choices in self._wait(self._run_all(prepared, progress)) for news in choices
            ]
        except Refusal as error:
            raise _core.InvalidArgument(str(error)) from None

    async def _run_all(self, prepared: list["Prepared"], progress: bool) -> list[list["News"]]:
        from tqdm.auto import tqdm

        from kjit._server.jobs import gathered

        tokens = 0
        turns = asyncio.Semaphore(4 * self.scheduler.sequences)  # each that is queued has its own matcher

        async def run(each: "Prepared") -> list["News"]:
            nonlocal tokens
            async with turns:
                with self._jobs.open() as job:
                    await self._jobs.start(job, each)
                    choices = await gathered(job, self._jobs.follow(job))
            tokens += job.usage().generated
            bar.set_postfix_str(f"{tokens / (bar.format_dict['elapsed'] or 1):,.0f} tokens/s", refresh=False)
            bar.update()
            return choices

        with tqdm(total=len(prepared), unit="prompt", disable=not progress) as bar, ExitStack() as stack:
            tasks = [asyncio.create_task(run(each)) for each in prepared]
            for task in tasks:
                stack.callback(task.cancel)
            return await asyncio.gather(*tasks)
