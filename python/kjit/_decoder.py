import os
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from kjit import _core, _hub, _interop
from kjit._compiler import Compiler, Path, default_compiler
from kjit._model import Model, native_draft_model, token_ids
from kjit._sampling import LogProbs, Sampling, filled, with_sampling

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _as_list(ids: Any) -> Any:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [ids] if isinstance(ids, int) else ids


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise _core.InvalidArgument(f"give {name} or {other_name}, not both")
    return other if value is None else value


def _says_stop(answer: object) -> bool:
    """Only a boolean does, of any library: `write` returns 0 for a token with no text."""
    return (isinstance(answer, bool) or "bool" in str(getattr(answer, "dtype", ""))) and not answer


class Decoder:
    """A language model and one sequence's context, from a Hugging Face folder or a name on the hub.

    It runs in bfloat16 on `device`, or with `reference` in float32 on the CPU. Given a `Model`, it shares its
    weights. Threads take turns.
    `engine` is as for `use_engine`, and by default the faster. The megakernel takes at most `max_blocks`
    multiprocessors.
    `generate` guesses up to so many `drafts` ahead, and checks them in one pass. They come from
    `draft_model`, or the checkpoint's MTP head, or the context. A trained drafter is rounded to
    `draft_format`. It makes only the drafts that should pay, unless `always_draft`.
    `dtype` and `batch_invariant` are as for `Scheduler`.
    """

    def __init__(
        self,
        model: Path | Model,
        *,
        max_context: int | None = None,
        chunk: int = 2048,
        device: int | None = None,
        reference: bool = False,
        compiler: Compiler = default_compiler,
        engine: str | None = None,
        max_blocks: int | None = None,
        drafts: int | None = None,
        draft_model: Path | Model | None = None,
        draft_format: str | None = None,
        always_draft: bool = False,
        dtype: str = "bf16",
        batch_invariant: bool = False,
    ) -> None:
        self._lock = threading.RLock()
        options = filled(
            _core.DecoderOptions(),
            max_context=max_context,
            chunk=chunk,
            engine=engine,
            max_blocks=max_blocks,
            drafts=drafts,
            draft_model=native_draft_model(draft_model, model, device, reference, compiler),
            draft_format=draft_format,
            always_draft=always_draft,
            dtype=dtype,
            batch_invariant=batch_invariant,
        )
        if isinstance(model, Model):
            model._require_own_placement(device, reference, compiler)
            self._native, self._folder = _core.Decoder(model._native, options), model._folder
            return
        folder = _hub.model_folder(model)
        device = _interop.current_device() if device is None else device
        self._native = _core.Decoder.load(compiler._compilers, folder, None if reference else device, options)
        self._folder = os.path.abspath(folder)

    def prefill(self, tokens: Iterable[SupportsIndex]) -> None:
        """Appends tokens to the context."""
        with self._lock:
            self._native.prefill(token_ids(tokens))

    def step(self, token: SupportsIndex) -> None:
        with self._lock:
            self._native.step(*token_ids([token]))

    def logits(self) -> Any:
        """The scores of the token that comes next, as a NumPy array of float32."""
        with self._lock:
            return self._native.logits()

    def generate(
        self,
        prompt: Iterable[SupportsIndex] = (),
        *,
        on_token: Callable[[int], object] | None = None,
        do_sample: bool | None = None,
        max_new_tokens: int | None = None,
        eos_token_id: SupportsIndex | Iterable[SupportsIndex] | None = None,
        **settings: "Unpack[Sampling]",
    ) -> list[int]:
        """Appends the prompt and then each token that it chooses, and returns those, an end token included.

        By default it is greedy, for up to 128 tokens. `on_token` gets each, and may return False to stop.
        The next three mean what they do in transformers, and the settings are those of `Scheduler.submit`.
        """
        given: dict[str, Any] = dict(settings)
        given["max_tokens"] = _either("max_tokens", given.get("max_tokens"), "max_new_tokens", max_new_tokens)
        given["end_tokens"] = _either(
            "end_tokens", given.get("end_tokens"), "eos_token_id", _as_list(eos_token_id)
        )
        if do_sample:
            given |= {name: value for name, value in self._usual_draw().items() if given.get(name) is None}
        elif do_sample is not None:
            given["temperature"] = 0
        options = with_sampling(_core.GenerateOptions(), given, self.end_tokens)
        emit = None if on_token is None else lambda token: not _says_stop(on_token(token))
        with self._lock:
            return self._native.generate(token_ids(prompt), options, emit)

    def _usual_draw(self) -> dict[str, float]:
        file = _core.SamplingDefaults.load(self._folder)
        if unserved := ", ".join(file.unserved):
            warnings.warn(
                f"these settings of generation_config.json are not applied: {unserved}", stacklevel=3
            )
        return {
            name: int(value) if value.is_integer() else value
            for name, value in file.as_transformers().items()
        }

    def use_engine(self, name: str) -> None:
        """Takes later steps with "composed" or "megakernel". Falls back to "composed", and logs why."""
        with self._lock:
            self._native.use_engine(name)

    def trace_step(self, token: SupportsIndex) -> str:
        """As `step`, with the megakernel. Returns the JSON of a Chrome trace of its phases."""
        with self._lock:
            return self._native.trace_step(*token_ids([token]))

    def reset(self) -> None:
        """Empties the context."""
        with self._lock:
            self._native.reset()

    @property
    def position(self) -> int:
        """How many tokens the context holds."""
        return self._native.position

    @property
    def log_probs(self) -> list[LogProbs]:
        """One for each token of the latest `generate`, if that asked."""
        with self._lock:
            return list(map(LogProbs._make, self._native.log_probs))

    @property
    def draft_counts(self) -> tuple[int, int]:
        """How many drafts it has checked, and how many of them it accepted."""
        return self._native.draft_counts

    @property
    def engine(self) -> str:
        return self._native.engine

    @property
    def max_context(self) -> int:
        return self._native.max_context

    @property
    def vocabulary(self) -> int:
        return self._native.vocabulary

    @property
    def end_tokens(self) -> list[int]:
        return self._native.end_tokens
