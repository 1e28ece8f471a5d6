"""Keeps long work on the event loop from holding up other requests."""

import asyncio
import time

_SLICE = 0.002  # seconds


class Pacer:
    """Long work runs in slices, one to a round of the loop, however many requests have some."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._since: float | None = None

    async def pause(self) -> None:
        """Returns at once while this round's slice lasts."""
        if self._since is not None and time.monotonic() - self._since > _SLICE:
            async with self._turn:
                await asyncio.sleep(0)
        if self._since is None:
            self._since = time.monotonic()
            asyncio.get_running_loop().call_soon(self._end_round)

    def _end_round(self) -> None:
        self._since = None
