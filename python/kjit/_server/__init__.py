"""OpenAI's and Anthropic's APIs over a Scheduler.

Each of `routes` translates its body into a `Query`, and a job's `News` into its own answer. All between is
shared, with `kjit.LLM` too.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

PATIENCE = 60  # seconds, for a client that sends or takes nothing

Json = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    folder: Path
    name: str
    max_queue: int
    vocabulary: int
    end_tokens: list[int]
    allow_special_tokens: bool
    report_cached_tokens: bool
    api_key: str | None = None
    split: bool = False  # among ranks, which must all end if one does


class Refusal(Exception):
    """An error for the client, with the field that is to blame."""

    def __init__(
        self, message: str, field: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status, self.code = field, status, code
