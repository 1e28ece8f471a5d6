"""OpenAI's API over a Scheduler."""

from dataclasses import dataclass
from pathlib import Path

PATIENCE = 60  # seconds, for a client that sends or takes nothing


@dataclass(frozen=True)
class Settings:
    folder: Path
    name: str
    api_key: str | None
    max_queue: int
    vocabulary: int
    end_tokens: list[int]
    allow_special_tokens: bool
    report_cached_tokens: bool
    split: bool  # among ranks, which must all end if one does
