import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kjit import _core, _hub, _interop
from kjit._compiler import Compiler, Path, default_compiler
from kjit._model import Model, Tokens, native_draft_model, token_ids
from kjit._sampling import LogProbs, Sampling, filled, with_sampling

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Counts(NamedTuple):
    """The first three are of this moment, and the others since the scheduler was made."""

    waiting: int
    running: int
    free_tokens: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    set_aside: int


class Reply:
    """A request's tokens, which iterating gives as they come. Letting go of it cancels the request.

    One thread at a time may read it, and any may cancel it. The attributes grow as it is read. `finish` is
    then None, "end_token", "max_tokens" or "cancelled", and `cached_tokens` of the prompt were reused.
    Any `prompt_log_probs` come with the first token, and are of each of the prompt's tokens but its first.
    """

    def __init__(self, native: _core.Reply, scheduler: "Scheduler") -> None:
        self._native, self._scheduler = native, scheduler
        self.tokens: list[int] = []
        self.log_probs: list[LogProbs] = []
        self.prompt_log_probs: list[LogProbs] = []
        self.finish: str | None = None
        self.cached_tokens = 0

    def __iter__(self) -> Iterator[int]:
        given = 0
        while given < len(self.tokens) or self.finish is None:
            if given == len(self.tokens):
                self._take(self._native.read())
            else:
                yield self.tokens[given]
                given += 1

    def result(self) -> list[int]:
        """Waits for the end, and returns all the tokens, an end token included."""
        self._take(self._native.read_all())
        return self.tokens

    def cancel(self) -> None:
        """Ends the request within a step or two."""
        self._native.cancel()

    def _take(self, part: "_core._Part") -> None:
        tokens, log_probs, self.finish, self.cached_tokens, prompt_log_probs = part
        self.prompt_log_probs += map(LogProbs._make, prompt_log_probs)
        self.tokens += tokens
        self.log_probs += map(LogProbs._make, log_probs)


class Scheduler:
    """Runs many requests on one model, in batches that they join and leave. Any thread may use it.

    The model is as for `Decoder`. Up to `sequences` run at once, each of up to `max_context` tokens, in a
    cache of `tokens`; by default what nine tenths of the free memory allow, or what the weights leave of the
    share `gpu_memory_utilization` of all. A step takes up to `chunk`.
    Prefixes that the cache evicts stay in up to `host_cache_bytes` of host memory.
    With `batch_invariant`, a request's tokens and log-probabilities never depend on the others.
    `dtype`, `engine` and `max_blocks` are as for `Cache`, and the options of drafts as for `Decoder`.
    """

    def __init__(
        self,
        model: Path | Model,
        *,
        sequences: int | None = None,
        max_context: int | None = None,
        tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        chunk: int | None = None,
        batch_invariant: bool = False,
        reuse_prefixes: bool = True,
        host_cache_bytes: int = 0,
        dtype: str = "bf16",
        engine: str | None = None,
        max_blocks: int | None = None,
        drafts: int | None = None,
        draft_model: Path | Model | None = None,
        draft_format: str | None = None,
        always_draft: bool = False,
        device: int | None = None,
        reference: bool = False,
        compiler: Compiler = default_compiler,
    ) -> None:
        options = filled(
            _core.SchedulerOptions(),
            sequences=sequences,
            max_context=max_context,
            tokens=tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            chunk=chunk,
            batch_invariant=batch_invariant,
            reuse_prefixes=reuse_prefixes,
            host_cache_bytes=host_cache_bytes,
            dtype=dtype,
            engine=engine,
            max_blocks=max_blocks,
            drafts=drafts,
            draft_model=native_draft_model(draft_model, model, device, reference, compiler),
            draft_format=draft_format,
            always_draft=always_draft,
        )
        if isinstance(model, Model):
            model._require_own_placement(device, reference, compiler)
            self._native = _core.Scheduler(model._native, options)
        else:
            folder = _hub.model_folder(model)
            device = _interop.current_device() if device is None else device
            self._native = _core.Scheduler.load(
                compiler._compilers, folder, None if reference else device, options
            )
        weakref.finalize(self, self._native.close)

    @staticmethod
    def follow(model: Model, **options: Any) -> None:
        """With a split model, rank 0 makes the Scheduler, and every other calls this with the same options.

        It does this rank's part of each step, and returns when that Scheduler is closed.
        """
        native = _core.SchedulerOptions()
        if unknown := options.keys() - set(dir(native)):
            raise _core.InvalidArgument(f"follow takes no {min(unknown)}")
        options["draft_model"] = native_draft_model(options.get("draft_model"), model)
        _core.Scheduler.follow(model._native, filled(native, **options))

    def submit(
        self,
        prompt: Tokens,
        *,
        cache_salt: str | None = None,
        prompt_log_probs: int | None = None,
        **settings: "Unpack[Sampling]",
    ) -> Reply:
        """Queues a request, and does not wait. By default it is greedy, and a draw has a random seed.

        The scheduler's thread calls any `mask`. Only requests with the same `cache_salt` share prefixes.
        `prompt_log_probs` is as `log_probs`, for the prompt.
        """
        request = with_sampling(_core.Request(), dict(settings), self.end_tokens)
        filled(request, prompt=token_ids(prompt), cache_salt="" if cache_salt is None else cache_salt)
        return Reply(self._native.submit(filled(request, prompt_log_probs=prompt_log_probs)), self)

    def generate(self, prompts: Iterable[Tokens], **settings: Any) -> list[list[int]]:
        """Each prompt's tokens, an end token included. The settings are `submit`'s."""
        replies: list[Reply] = []
        try:
            for index, prompt in enumerate(prompts):
                try:
                    replies.append(self.submit(prompt, **settings))
                except _core.InvalidArgument as error:
                    raise _core.InvalidArgument(f"request {index}: {error}") from None
            return [reply.result() for reply in replies]
        finally:
            for reply in replies:
                reply.cancel()

    def update_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Writes tensors over the weights of those names, which are transformers', and forgets every prefix.

        Like the next three, it waits for the requests submitted before it, and later ones wait for it.
        """
        tensors = {name: _interop.export(name, tensor, 0, False) for name, tensor in dict(weights).items()}
        self._native.update_weights(tensors)

    def reset_prefix_cache(self) -> None:
        self._native.reset_prefix_cache()

    def sleep(self) -> None:
        """Gives back the memory of the cache, and keeps the weights. Requests fail until `wake_up`."""
        self._native.sleep()

    def wake_up(self) -> None:
        self._native.wake_up()

    def close(self) -> None:
        """Cancels every request and frees the cache. So does leaving a `with`, or letting go of it."""
        self._native.close()

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def counts(self) -> Counts:
        return Counts(*self._native.counts())

    @property
    def draft_counts(self) -> tuple[int, int]:
        """How many drafts it has checked, and how many of them it accepted."""
        return self._native.draft_counts

    @property
    def sequences(self) -> int:
        return self._native.sequences

    @property
    def max_context(self) -> int:
        return self._native.max_context

    @property
    def tokens(self) -> int:
        """That the cache holds."""
        return self._native.tokens

    @property
    def chunk(self) -> int:
        return self._native.chunk

    @property
    def engine(self) -> str:
        """That takes a step of one token: "megakernel", "composed" or "reference"."""
        return self._native.engine

    @property
    def vocabulary(self) -> int:
        return self._native.vocabulary

    @property
    def end_tokens(self) -> list[int]:
        return self._native.end_tokens
