"""Loading what a model needs, off the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig
from tokenweir.model.files import ModelFiles
from tokenweir.model.folder import load_files
from tokenweir.upstream.interface import Upstream

log = logging.getLogger(__name__)
T = TypeVar("T")
# Loading holds the interpreter's lock, so many models at once would keep the event loop from its probes.
_loading_slots = threading.Semaphore(2)


def codec_from_source(source: str, config: ModelConfig) -> Codec:
    with _loading_slots:
        files = load_files(source, revision=config.revision, chat_template=config.chat_template)
        return codec_from_files(files, config)


def codec_from_files(files: ModelFiles, config: ModelConfig) -> Codec:
    return Codec(
        files, config.format, config.decoder_settings, config.chat_template_kwargs, config.trust_control_tokens
    )


def embedded_engine(source: str, codec: Codec, config: ModelConfig) -> Upstream:
    from tokenweir.upstream.embedded import load_engine  # a gateway before a server never needs numpy

    return load_engine(source, replace(codec.files, end_ids=codec.end_ids), revision=config.revision)


def log_codec(name: str, codec: Codec) -> None:
    files, recognition = codec.files, codec.recognition
    log.info("%s: vocabulary from %s, template from %s", name, files.vocabulary_origin, files.template_origin)
    level = logging.INFO if recognition.is_fully_served else logging.WARNING
    log.log(level, "%s: format %s (%s)", name, codec.format.name, recognition.reason)


async def in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C does not have to wait for a download to end."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
