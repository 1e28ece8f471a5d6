"""`kjit serve`, up to where the model and the tokenizer are loaded."""

import asyncio
import importlib.util
import os
import signal
import socket
import sys
from pathlib import Path

from kjit import _core, _hub, _ranks, _text
from kjit._server import PATIENCE, Settings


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


def _key(options: _core.Options) -> str | None:
    key = os.environ.get("KJIT_API_KEY") if options.api_key is None else options.api_key
    # An empty one is most likely a script's mistake, which would leave the server open.
    if key is not None and not (key and all(" " < letter <= "~" for letter in key)):
        source = "KJIT_API_KEY" if options.api_key is None else "--api-key"
        raise _core.InvalidArgument(f"{source}: expected printable ASCII with no spaces, and some of it")
    return key


def _chat_template(options: _core.Options) -> str | None:
    if options.chat_template is None:
        return None
    try:
        with _text.opened(Path(options.chat_template)) as file:
            return file.read()
    except OSError as error:
        raise _core.InvalidArgument(f"--chat-template: {error}") from None


def run(options: _core.Options) -> int:
    name = os.fsencode(options.model if options.served_name is None else options.served_name)
    key, port = _key(options), _core.count_of("--port", options.port, 0, 65535, "")
    max_queue = _core.count_of("--max-queue", options.max_queue, 0, 1 << 20, "")
    chat_template = _chat_template(options)
    _hub.resolve_names(options)
    options.check_scheduling()
    if options.follows():
        options.follow_scheduler()
        return 0
    for package in ("aiohttp", "pydantic", "llguidance", "prometheus_client", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise _core.Unavailable(f"serve needs the Python package {package}: pip install '.[serve]'")
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    size, _, end_tokens = _core.describe_checkpoint(options.model)
    settings = Settings(
        folder=Path(options.model),
        name=name.decode(errors="backslashreplace"),
        api_key=key,
        max_queue=max_queue,
        vocabulary=size,
        end_tokens=end_tokens,
        allow_special_tokens=options.allow_special_tokens,
        report_cached_tokens=options.report_cached_tokens,
        split=options.ranks is not None,
    )
    with _bind(options.host, port) as listener:
        loading = _ranks.in_background(options.load_scheduler)
        # transformers would take a second or two to import PyTorch, which a tokenizer does not need.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from kjit._server import app, vocabulary  # seconds of work, which the load hides

        tokenizer = _text.use_chat_template(_text.require_tokenizer(settings.folder), chat_template)
        words = vocabulary.Vocabulary(tokenizer, settings)
        scheduler = loading.result()
        try:
            asyncio.run(app.serve(settings, scheduler, words, listener))
        finally:
            scheduler.close()
    return 0
