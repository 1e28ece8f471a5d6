"""The server's log. If nobody reads it, lines are dropped, and no request waits."""

import contextlib
import logging
import os
import queue
import sys
import threading

_MOST_WAITING = 1 << 14  # lines
_LAST_SECONDS = 1


class Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._add(f"kjit: {self.format(record)}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        self._add(b"")
        self._writer.join(_LAST_SECONDS)
        super().close()

    def _add(self, line: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def _write(self) -> None:
        """Past sys.stderr, whose lock a blocked thread would keep at the exit."""
        with contextlib.suppress(OSError):
            while line := self._lines.get():
                while line:
                    line = line[os.write(sys.stderr.fileno(), line) :]
