import operator
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from kjit import _core, _interop, _language
from kjit._compiler import Compiler, Path, default_compiler


def _token_ids(tokens: Iterable[SupportsIndex]) -> list[int]:
    try:
        ids = [operator.index(token) for token in (tokens.tolist() if hasattr(tokens, "tolist") else tokens)]
    except TypeError as error:
        raise _core.InvalidArgument(f"expected a flat list of token ids: {error}") from None
    if ids and (largest := max(ids, key=abs)).bit_length() > 31:
        raise _core.InvalidArgument(f"the token id {largest} is out of range")
    return ids


class Decoder:
    """A language model and one sequence's context, from a Hugging Face folder or a name on the hub.

    It runs in bfloat16 on `device`, or with `reference` in float32 on the CPU. Threads take turns.
    `engine` is as for `use_engine`, and by default the faster. The megakernel takes at most `max_blocks`
    multiprocessors.
    """

    def __init__(
        self,
        model: Path,
        *,
        max_context: int | None = None,
        chunk: int = 2048,
        device: int | None = None,
        reference: bool = False,
        compiler: Compiler = default_compiler,
        engine: str | None = None,
        max_blocks: int | None = None,
    ) -> None:
        folder = _language.download(model) if isinstance(model, str) and not os.path.isdir(model) else model
        device = _interop.current_device() if device is None else device
        self._native = _core.Decoder.load(
            compiler._compilers, folder, None if reference else device, max_context, chunk, engine, max_blocks
        )
        self._lock = threading.RLock()

    def prefill(self, tokens: Iterable[SupportsIndex]) -> None:
        """Appends tokens to the context."""
        with self._lock:
            self._native.prefill(_token_ids(tokens))

    def step(self, token: SupportsIndex) -> None:
        with self._lock:
            self._native.step(*_token_ids([token]))

    def logits(self) -> Any:
        """The scores of the token that comes next, as a NumPy array of float32."""
        with self._lock:
            return self._native.logits()

    def generate(
        self,
        prompt: Iterable[SupportsIndex] = (),
        *,
        max_tokens: int = 128,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 0,
        end_tokens: Iterable[SupportsIndex] | None = None,
        on_token: Callable[[int], bool | None] = lambda token: None,
    ) -> list[int]:
        """Appends the prompt and then each token that it chooses, and returns those, an end token included.

        `on_token` hears of each, and may return False to stop.
        """
        ends = None if end_tokens is None else _token_ids(end_tokens)
        options = _core.GenerateOptions(max_tokens, temperature, top_k, top_p, seed, ends)
        with self._lock:
            return self._native.generate(
                _token_ids(prompt), options, lambda token: on_token(token) is not False
            )

    def use_engine(self, name: str) -> None:
        """Takes later steps with "composed" or "megakernel". Falls back to "composed", and logs why."""
        with self._lock:
            self._native.use_engine(name)

    def trace_step(self, token: SupportsIndex) -> str:
        """As `step`, with the megakernel. Returns the JSON of a Chrome trace of its phases."""
        with self._lock:
            return self._native.trace_step(*_token_ids([token]))

    def reset(self) -> None:
        """Empties the context."""
        with self._lock:
            self._native.reset()

    @property
    def position(self) -> int:
        """How many tokens the context holds."""
        return self._native.position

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
