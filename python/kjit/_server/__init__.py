"""`kjit serve`: OpenAI's API over a Scheduler."""

import asyncio
import importlib.util
import os
import signal
import socket
import sys

from kjit import _core, _language, _ranks

PATIENCE = 60  # seconds, for a client that sends or takes nothing


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a wrong address fails at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * PATIENCE)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _core.InvalidArgument(f"cannot listen on {host!r}, port {port}: {error}") from None
    return listener


def run(settings: _core.ServerSettings) -> None:
    for package in ("aiohttp", "pydantic", "llguidance", "prometheus_client", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise _core.Unavailable(f"serve needs the Python package {package}: pip install '.[serve]'")
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    with _bind(settings.host, settings.port) as listener:
        loading = _ranks.in_background(settings.load)
        # transformers would take a second or two to import PyTorch, which a tokenizer does not need.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from kjit._server import app, vocabulary  # seconds of work, which the load hides

        tokenizer = _language.load_tokenizer(settings.folder)
        if tokenizer is None:
            raise _core.InvalidArgument(f"{str(settings.folder)!r} has no tokenizer")
        words = vocabulary.Vocabulary(tokenizer, settings)
        scheduler = loading.result()
        try:
            asyncio.run(app.serve(settings, scheduler, words, listener))
        finally:
            scheduler.close()
