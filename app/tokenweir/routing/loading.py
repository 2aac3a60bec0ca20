"""Loading what a model needs, off the event loop. A loaded model belongs to what it was made from, not to a name."""

import asyncio
import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig
from tokenweir.model.files import ModelFiles
from tokenweir.model.folder import FILES, load_files
from tokenweir.model.template import ChatTemplate, NoTemplateError
from tokenweir.upstream.interface import Upstream
from tokenweir.waiting import in_background

log = logging.getLogger(__name__)

# Loading holds the interpreter's lock, so many models at once would keep the event loop from its probes.
_loading_slots = threading.Semaphore(2)


def codec_from_source(source: str, config: ModelConfig, servers_template: str | None = None) -> Codec:
    """Load a hub id or a folder. Blocks."""
    load = partial(load_files, source, revision=config.revision, chat_template=config.chat_template)
    return _codec(partial(load, servers_template=servers_template), config)


def _codec(load: Callable[[], ModelFiles], config: ModelConfig) -> Codec:
    with _loading_slots:
        return Codec(
            load(),
            config.format,
            config.decoder_settings,
            config.chat_template_kwargs,
            config.trust_control_tokens,
            config.image_placeholder,
        )


def embedded_engine(source: str, codec: Codec, config: ModelConfig) -> Upstream:
    from tokenweir.upstream.embedded import load_engine  # a gateway before a server never needs numpy

    return load_engine(source, replace(codec.files, end_ids=codec.end_ids), revision=config.revision)


def log_codec(name: str, codec: Codec) -> None:
    files = codec.files
    recognition = codec.recognition
    log.info("%s: vocabulary from %s, template from %s", name, files.vocabulary_origin, files.template_origin)
    if codec.template_kwargs != codec.untuned.template_kwargs:
        log.info("%s: template switches, with those of its server: %r", name, dict(codec.template_kwargs))
    level = logging.INFO
    if not recognition.passes_probes:
        level = logging.WARNING
    log.log(level, "%s: format %s (%s)", name, codec.format.name, recognition.reason)
    for doubt in recognition.doubts:
        log.info("%s: %s; `tokenweir check --upstream` tries the model itself", name, doubt)


class Loader:
    """Loads each codec once, for as long as something uses it."""

    def __init__(self) -> None:
        self._loaded: WeakValueDictionary[Hashable, Codec] = WeakValueDictionary()
        self._by_content: WeakValueDictionary[Hashable, Codec] = WeakValueDictionary()
        self._loading: dict[Hashable, asyncio.Task[Codec]] = {}

    async def from_source(self, source: str, config: ModelConfig, servers_template: str | None = None) -> Codec:
        """`servers_template` is taken only if the files have none."""
        stamps = _stamps([Path(source, name) for name in FILES])
        try:
            return await self._once((source, stamps), config, partial(codec_from_source, source, config))
        except NoTemplateError:
            if not servers_template:
                raise
        load = partial(codec_from_source, source, config, servers_template)
        return await self._once((source, stamps, servers_template), config, load)

    async def from_server(
        self, model: Hashable, fingerprint: str, fetch: Callable[[], ModelFiles], config: ModelConfig
    ) -> Codec:
        """Such a codec encodes on its model's servers, so no other model shares it."""
        return await self._once((model, fingerprint), config, partial(_codec, fetch, config), owner=model)

    async def tuned(self, own: Codec, template: ChatTemplate, template_kwargs: Mapping[str, Any]) -> Codec:
        if template is own.files.template and template_kwargs == own.template_kwargs:
            return own
        # A tuned codec keeps its own alive, so that id cannot come to mean another.
        key = id(own), template.source, repr(template_kwargs)
        return await self._under(key, partial(own.tuned, template, template_kwargs), owner=id(own))

    async def _once(
        self, identity: Hashable, config: ModelConfig, load: Callable[[], Codec], owner: Hashable = None
    ) -> Codec:
        key = identity, config.codec_settings, _stamps(filter(None, [config.chat_template]))
        return await self._under(key, load, owner)

    async def _under(self, key: Hashable, load: Callable[[], Codec], owner: Hashable) -> Codec:
        if codec := self._loaded.get(key):
            return codec
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(key, load, owner))
        return await asyncio.shield(self._loading[key])

    async def _load(self, key: Hashable, load: Callable[[], Codec], owner: Hashable) -> Codec:
        try:
            codec = await in_background(load)
        finally:
            del self._loading[key]
        # Servers may keep the same files in different places, and their replicas still have to form one pool.
        content = codec.fingerprint, codec.files.max_new_tokens, owner
        self._loaded[key] = codec = self._by_content.setdefault(content, codec)
        return codec


def _stamps(files: Iterable[Path]) -> Hashable:
    """Something that changes when one of these files does."""
    stamps = []
    for file in files:
        with suppress(OSError, ValueError):
            status = file.stat()
            stamps.append((file.name, status.st_size, status.st_mtime_ns))
    return tuple(stamps)
