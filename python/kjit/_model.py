import operator
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from kjit import _core, _hub, _interop, _ranks
from kjit._compiler import Compiler, Path, default_compiler

Tokens = Iterable[SupportsIndex]
Feed = tuple[int, Tokens] | tuple[int, Tokens, int]


def token_ids(tokens: Tokens) -> list[int]:
    try:
        ids = [operator.index(token) for token in (tokens.tolist() if hasattr(tokens, "tolist") else tokens)]
    except TypeError as error:
        raise _core.InvalidArgument(f"expected a flat list of token ids: {error}") from None
    if ids and (largest := max(ids, key=abs)).bit_length() > 31:
        raise _core.InvalidArgument(f"the token id {largest} is out of range")
    return ids


def _checked(feed: Feed) -> tuple[int, list[int], int]:
    if not isinstance(feed, tuple | list) or len(feed) not in (2, 3):
        raise _core.InvalidArgument(
            f"batch: expected (sequence, tokens) or (sequence, tokens, logits), got {feed!r:.60}"
        )
    return feed[0], token_ids(feed[1]), feed[2] if len(feed) == 3 else 1


class Model:
    """A language model's weights, from a Hugging Face folder or a name on the hub. Threads may share it.

    It runs in bfloat16 on `device`, or with `reference` in float32 on the CPU. With a `group` of
    torch.distributed, each of its ranks holds a share, and all must make the same calls in the same order.
    """

    def __init__(
        self,
        model: Path,
        *,
        device: int | None = None,
        reference: bool = False,
        compiler: Compiler = default_compiler,
        group: Any = None,
    ) -> None:
        folder = _hub.model_folder(model)
        device = _interop.current_device() if device is None else device
        gpu = None if reference else device
        ranks = None if group is None else _ranks.of_group(group, gpu)
        self._native = _core.Model.load(compiler._compilers, folder, gpu, ranks)
        self._folder = os.path.abspath(folder)

    @staticmethod
    def _require_own_placement(device: int | None, reference: bool, compiler: Compiler) -> None:
        if device is not None or reference or compiler is not default_compiler:
            raise _core.InvalidArgument("device, reference and compiler are the Model's to choose")

    def forward(
        self, cache: "Cache", batch: Mapping[int, Tokens] | Iterable[Feed], *, out: Any = None
    ) -> Any:
        """Appends tokens to sequences, and returns rows of logits in the batch's order, as NumPy's float32.

        A feed is `(sequence, tokens)`, whose last token gets a row, or `(sequence, tokens, logits)`, where so
        many of the last do. With `out`, a [rows, vocabulary] of float32 on the GPU, the rows go there on
        its library's current stream, and the call does not wait.
        """
        feeds = [_checked(feed) for feed in (batch.items() if isinstance(batch, Mapping) else batch)]
        with cache._lock:
            if out is None:
                return self._native.forward(cache._native, feeds)
            stream = _interop.current_stream([out])
            self._native.forward_into(
                cache._native, feeds, _interop.export("out", out, stream, written=True), stream
            )
            return out

    @property
    def vocabulary(self) -> int:
        return self._native.vocabulary

    @property
    def max_context(self) -> int:
        """The longest sequence that it was made for."""
        return self._native.max_context

    @property
    def end_tokens(self) -> list[int]:
        return self._native.end_tokens


def native_draft_model(
    draft_model: Path | Model | None,
    model: Path | Model,
    device: int | None = None,
    reference: bool = False,
    compiler: Compiler = default_compiler,
) -> _core.Model | None:
    if draft_model is None or isinstance(draft_model, Model):
        return None if draft_model is None else draft_model._native
    if isinstance(model, Model):
        raise _core.InvalidArgument("beside a Model, draft_model must be a Model too")
    return Model(draft_model, device=device, reference=reference, compiler=compiler)._native


class Cache:
    """What a Model keeps of up to `sequences`, each of up to `max_context` tokens. Threads take turns.

    They share room for `tokens`, by default enough for all. Keys and values are "bf16" or "e4m3".
    Batches of up to 16 tokens go to `engine`, "composed" or "megakernel"; by default to the faster. The
    megakernel takes at most `max_blocks` multiprocessors.
    """

    def __init__(
        self,
        model: Model,
        *,
        sequences: int = 16,
        max_context: int | None = None,
        tokens: int | None = None,
        dtype: str = "bf16",
        chunk: int = 2048,
        engine: str | None = None,
        max_blocks: int | None = None,
    ) -> None:
        self._native = _core.Cache(
            model._native, sequences, max_context, tokens, dtype, chunk, engine, max_blocks
        )
        self._lock = threading.RLock()

    def add(self) -> int:
        """An empty sequence."""
        with self._lock:
            return self._native.add()

    def fork(self, sequence: int) -> int:
        """A copy, which shares the pages that neither writes to."""
        with self._lock:
            return self._native.fork(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        """Cuts a sequence back, if its state allows that."""
        with self._lock:
            self._native.truncate(sequence, length)

    def remove(self, sequence: int) -> None:
        with self._lock:
            self._native.remove(sequence)

    def length(self, sequence: int) -> int:
        with self._lock:
            return self._native.length(sequence)

    @property
    def engine(self) -> str:
        """That computed the latest `forward`."""
        with self._lock:
            return self._native.engine

    @property
    def free_tokens(self) -> int:
        """In the pages that no sequence has."""
        with self._lock:
            return self._native.free_tokens
