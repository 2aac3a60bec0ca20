"""The keys under which turns are stored. Stored turns are found only while every byte that is hashed here stays."""

from collections.abc import Sequence
from hashlib import sha256

import msgspec

from tokenweir.memory.arguments import canonical_calls
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.routing.replicas import Pool

_encode = msgspec.msgpack.encode


class TurnKeys:
    """The keys of one conversation's turns, which have to be asked for in their order.

    A turn with calls is found by the id of its first. Any other is found by all that came before it, so the messages
    are hashed only as far as that needs, which in a tool loop is not at all. Such a turn has two keys: one by what the
    messages mean, and the one of 0.2.0, by their very bytes, which is only read.
    """

    def __init__(self, owner: bytes, pool: Pool, cache_salt: str | None, conversation: Conversation) -> None:
        self._conversation = conversation
        self._scope = _encode(("turn", owner, pool.model.name, pool.codec.fingerprint, cache_salt))
        self._by_meaning = sha256()
        self._by_bytes = sha256()
        self._tools = conversation.all_tools
        self._digests: dict[int, bytes] = {}
        self._hashed = -1  # how many messages are in those hashes, after the setting

    def of(self, position: int, turn: Message) -> list[bytes]:
        """Where a turn at this position may be. It is written under the first."""
        if turn.calls:
            return [self.of_call(turn.calls[0].id)]
        self._hash_up_to(position)
        by_meaning = self._by_meaning.copy()
        by_meaning.update(_encode((turn.text.strip(), turn.reasoning.strip())))
        by_bytes = self._by_bytes.copy()
        by_bytes.update(_encode((turn.text, turn.reasoning)))
        return [by_meaning.digest(), by_bytes.digest()]

    def of_call(self, call_id: str) -> bytes:
        return sha256(self._scope + _encode(call_id)).digest()

    def of_lineage(self, record: str) -> bytes:
        """Where a reply's lineage is kept by itself, under the name of its record."""
        return sha256(self._scope + _encode(("lineage", record))).digest()

    def digest_at(self, position: int) -> bytes:
        """The digest of one message. A long history's texts are so hashed once, for the keys and for its own digest."""
        digest = self._digests.get(position)
        if digest is None:
            digest = self._digests[position] = digest_of(self._conversation.messages[position])
        return digest

    def _hash_up_to(self, count: int) -> None:
        conversation = self._conversation
        if self._hashed < 0:
            setting = conversation.tools, conversation.documents, conversation.template_kwargs
            self._by_bytes.update(self._scope + msgspec.json.encode(setting))
            self._by_meaning.update(self._by_bytes.digest())
            self._hashed = 0
        for position in range(self._hashed, count):
            message = conversation.messages[position]
            said = message.role, message.name, message.text, message.calls, message.call_id, images_in(message)
            self._by_bytes.update(_encode(said))
            self._by_meaning.update(self.digest_at(position) + _encode(message.call_id))
            if message.calls:
                ids = [call.id for call in message.calls]
                self._by_meaning.update(_encode((ids, canonical_calls(message.calls, self._tools))))
        self._hashed = count


def digest_of(message: Message) -> bytes:
    """What a message means, but for its calls and its reasoning."""
    said = _encode((message.role, message.name, meant_text(message), images_in(message)))
    if message.added_tools:
        said += msgspec.json.encode(message.added_tools)
    return sha256(said).digest()


def meant_text(message: Message) -> str:
    """Clients trim what the model wrote."""
    if message.role == "assistant":
        return message.text.strip()
    return message.text


def images_in(message: Message) -> Sequence[object]:
    if not message.parts:
        return ()
    return [part.base64 for part in message.parts if not isinstance(part, str)]
