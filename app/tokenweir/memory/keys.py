"""The keys under which turns are stored. Stored turns are found only while every byte that is hashed here stays."""

from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256

import msgspec

from tokenweir.decoding.events import ToolCall
from tokenweir.memo import Memo
from tokenweir.memory.arguments import canonical_calls
from tokenweir.prompt.conversation import Conversation, Message, Tool, for_each_message
from tokenweir.routing.replicas import Pool

_FEW_MESSAGES = 8
_encode = msgspec.msgpack.encode


class Gist(msgspec.Struct, frozen=True, gc=False):
    """All that is hashed of one message when it is part of a history."""

    digest: bytes  # without its calls
    with_calls: bytes
    link: bytes  # what it adds to the key of a later turn


class TurnKeys:
    """The keys of one conversation's turns, which have to be asked for in their order.

    A turn with calls is found by the id of its first. Any other is found by what all the messages before it mean.
    0.2.0 stored such a turn by their very bytes, so that key is read too, if the store `may_be_older` than this code.
    """

    def __init__(
        self,
        owner: bytes,
        pool: Pool,
        cache_salt: str | None,
        conversation: Conversation,
        known_gists: Memo[Gist],
        may_be_older: bool,
    ) -> None:
        self._conversation = conversation
        self._scope = _encode(("turn", owner, pool.model.name, pool.codec.fingerprint, cache_salt))
        self._known_gists = known_gists
        self._may_be_older = may_be_older
        self._hashed = -1  # how many messages are in the two hashes, after the setting

    @property
    def is_long(self) -> bool:
        """Whether what is worked out is worth keeping. Short conversations would only fill the memos."""
        return len(self._conversation.messages) > _FEW_MESSAGES

    @cached_property
    def tools(self) -> list[Tool]:
        return self._conversation.all_tools

    @cached_property
    def memo_scope(self) -> bytes:
        """What a call means depends on its tool's defaults, so what is worked out holds only under the same tools."""
        return sha256(self._scope + msgspec.json.encode(self.tools)).digest()

    @cached_property
    def gists(self) -> list[Gist]:
        if not self.is_long:
            return list(map(self._gist_of, self._conversation.messages))
        return for_each_message(self._conversation.messages, self._gist_of, self._known_gists, self.memo_scope)

    def of(self, position: int, turn: Message) -> list[bytes]:
        """Where a turn at this position may be. It is written under the first."""
        if turn.calls:
            return [self.of_call(turn.calls[0].id)]
        self._hash_up_to(position)
        by_meaning = self._by_meaning.copy()
        by_meaning.update(_encode((turn.text.strip(), turn.reasoning.strip())))
        if not self._may_be_older:
            return [by_meaning.digest()]
        by_bytes = self._by_bytes.copy()
        by_bytes.update(_encode((turn.text, turn.reasoning)))
        return [by_meaning.digest(), by_bytes.digest()]

    def of_call(self, call_id: str) -> bytes:
        return sha256(self._scope + _encode(call_id)).digest()

    def of_lineage(self, record: str) -> bytes:
        """Where a reply's lineage is kept by itself, under the name of its record."""
        return sha256(self._scope + _encode(("lineage", record))).digest()

    def _gist_of(self, message: Message) -> Gist:
        digest = digest_of(message)
        link = digest + _encode(message.call_id)
        if message.calls:
            ids = [call.id for call in message.calls]
            link += _encode((ids, canonical_calls(message.calls, self.tools)))
        return Gist(digest, with_calls(digest, message.calls), link)

    def _hash_up_to(self, count: int) -> None:
        conversation = self._conversation
        if self._hashed < 0:
            setting = conversation.tools, conversation.documents, conversation.template_kwargs
            self._by_bytes = sha256(self._scope + msgspec.json.encode(setting))
            self._by_meaning = sha256(self._by_bytes.digest())
            self._hashed = 0
        for gist in self.gists[self._hashed : count]:
            self._by_meaning.update(gist.link)
        if self._may_be_older:
            for message in conversation.messages[self._hashed : count]:
                said = message.role, message.name, message.text, message.calls, message.call_id, _images_in(message)
                self._by_bytes.update(_encode(said))
        self._hashed = count


def with_calls(digest: bytes, calls: Sequence[ToolCall]) -> bytes:
    if not calls:
        return digest
    return sha256(digest + _encode(canonical_calls(calls))).digest()


def digest_of(message: Message) -> bytes:
    """What a message means, but for its calls and its reasoning."""
    said = _encode((message.role, message.name, _meant_text(message), _images_in(message)))
    if message.added_tools:
        said += msgspec.json.encode(message.added_tools)
    return sha256(said).digest()


def _meant_text(message: Message) -> str:
    """Clients trim what the model wrote."""
    if message.role == "assistant":
        return message.text.strip()
    return message.text


def _images_in(message: Message) -> Sequence[object]:
    if not message.parts:
        return ()
    return [part.base64 for part in message.parts if not isinstance(part, str)]
