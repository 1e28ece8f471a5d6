"""What the answers of all routes share. Long lists are iterators, so that they can be written bit by bit."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from kjit._server import Json, Refusal
from kjit._server.bodies import Body
from kjit._server.choices import News
from kjit._server.jobs import Job

Asked = TypeVar("Asked", bound=Body)

dumps = json.JSONEncoder(default=list).encode


def parts_of(value: Any) -> Iterator[str]:
    """Its JSON, with each element of an iterator as a part of its own."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' * (index > 0)}{dumps(key)}: "
            yield from parts_of(each)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, each in enumerate(value):
            yield ", " * (index > 0)
            yield from parts_of(each) if isinstance(value, list) else [dumps(each)]
        yield "]"
    else:
        yield dumps(value)


def error_of(refusal: Refusal) -> Json:
    """In OpenAI's form."""
    kind = "rate_limit_error" if refusal.status == 429 else "invalid_request_error"
    kind = "server_error" if refusal.status >= 500 else kind
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": refusal.code}}


class Form(ABC, Generic[Asked]):
    """A route's answer to one request: whole, or as the events of a stream."""

    prefix: str
    after_events = b""

    def __init__(self, job: Job, body: Asked, request_id: str) -> None:
        self.job, self.body, self.request_id = job, body, request_id
        self.id, self.created = self.prefix + request_id, int(time.time())

    @abstractmethod
    def whole(self, choices: list[News]) -> Json: ...

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, news: News) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> Json: ...
