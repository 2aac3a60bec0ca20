"""Remembering each reply as the model wrote it, and finding it again in the history that a client sends back.

A turn with calls is found by the id that we gave its first call. Any other is found by all that its prompt was made of,
its text, and its reasoning if the client sent that. Callers may share a key, so nothing weaker may find one.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from tokenweir.decoding.events import ToolCall
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import ReplyResult, Result
from tokenweir.memory.stores import Store, StoreError
from tokenweir.model.ids import Ids
from tokenweir.prompt.conversation import Anchor, Conversation, Message, Spelling
from tokenweir.prompt.splicing import anchor_of, are_same_calls
from tokenweir.routing.replicas import Pool

VERSION = 1
_AMBIGUOUS = b"\xc0"  # in place of an entry, once replies that differ have claimed its key


class Entry(msgspec.Struct, frozen=True):
    """A remembered turn, as it is stored."""

    version: int
    reasoning: str
    text: str
    calls: list[ToolCall]
    spelling: Spelling | None


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(Entry).decode


class Recall:
    """One request's dealings with remembered turns. Only `fetch` does I/O."""

    def __init__(self, owner: bytes, pool: Pool, request: GenerationRequest, conversation: Conversation) -> None:
        self._request = request
        self._conversation = conversation
        self._scope = _encode(("turn", owner, pool.model.name, pool.codec.fingerprint, request.cache_salt))
        self._history = sha256()
        self._hashed = -1  # how many messages are in that, after the setting
        answered = conversation.messages[:-1] if conversation.ending == "continue" else conversation.messages
        self._keys = {
            position: self._key(position, message.text, message.reasoning, message.calls)
            for position, message in enumerate(answered)
            if message.role == "assistant"
        }

    @property
    def has_turns(self) -> bool:
        return bool(self._keys)

    async def fetch(self, store: Store) -> Sequence[bytes | None]:
        """A store that fails costs only the recall."""
        with suppress(StoreError):
            return await store.get(list(self._keys.values()))
        return ()

    def restored(self, fetched: Sequence[bytes | None]) -> GenerationRequest:
        """The request, with the reasoning and the spelling of each turn that came back unchanged."""
        messages = list(self._conversation.messages)
        for position, stored in zip(self._keys, fetched, strict=False):
            entry = _read(stored)
            if entry and _is_unchanged(messages[position], entry):
                messages[position] = replace(
                    messages[position], reasoning=entry.reasoning, spelling=entry.spelling, is_recalled=True
                )
        return replace(self._request, source=replace(self._conversation, messages=messages))

    def entries(self, result: Result) -> dict[bytes, bytes]:
        """What there is to remember of a job's replies."""
        if self._conversation.ending != "reply":  # the turn that comes back would be more than the reply
            return {}
        job = result.job
        anchor = anchor_of(job.prompts[0].rendering)
        entries: dict[bytes, bytes] = {}
        for key, entry in (pair for reply in result.replies for pair in self._entries_for(reply, anchor, job)):
            entries[key] = entry if entries.get(key, entry) == entry else _AMBIGUOUS
        return entries

    def _entries_for(self, reply: ReplyResult, anchor: Anchor, job: Job) -> Iterator[tuple[bytes, bytes]]:
        turn = reply.turn
        ids = _reusable_ids(reply, job)
        spelling = Spelling(anchor, Ids.of(ids).items, len(ids), job.codec.vocabulary.spell(ids)) if ids else None
        entry = _encode(Entry(VERSION, turn.reasoning, turn.text, turn.calls, spelling))
        for reasoning in {"", "" if turn.calls else turn.reasoning}:
            yield self._key(len(self._conversation.messages), turn.text, reasoning, turn.calls), entry

    def _key(self, position: int, text: str, reasoning: str, calls: Sequence[ToolCall]) -> bytes:
        """For a turn at this position. No call may be for an earlier one than the last was."""
        if calls:
            return sha256(self._scope + _encode(calls[0].id)).digest()
        self._hash_history(position)
        key = self._history.copy()
        key.update(_encode((text, reasoning)))
        return key.digest()

    def _hash_history(self, count: int) -> None:
        """Only as far as it is needed, which in a tool loop is not at all."""
        conversation = self._conversation
        if self._hashed < 0:
            setting = conversation.tools, conversation.documents, conversation.template_kwargs
            self._history.update(self._scope + msgspec.json.encode(setting))
        for message in conversation.messages[max(self._hashed, 0) : count]:
            images = [part.base64 for part in message.parts if not isinstance(part, str)]
            said = message.role, message.name, message.text, message.calls, message.call_id, images
            self._history.update(_encode(said))
        self._hashed = count


async def remember(store: Store, entries: dict[bytes, bytes]) -> None:
    """A key under which replies that differ have been stored finds neither."""
    with suppress(StoreError):
        known = await store.put(entries)
        contested = [
            key for key, old in zip(entries, known, strict=True) if old not in (None, _AMBIGUOUS, entries[key])
        ]
        await store.put(dict.fromkeys(contested, _AMBIGUOUS), overwrite=True)


def count_turns(job: Job) -> dict[str, int]:
    """How many of the assistant's turns in a history got their ids back, only their reasoning, or neither."""
    conversation = job.request.conversation
    if conversation is None:
        return {}
    turns = [message.is_recalled for message in conversation.messages if message.role == "assistant"]
    if not turns:
        return {}
    exact = len(job.prompts[0].reused)
    return {"exact": exact, "recalled": sum(turns) - exact, "missed": len(turns) - sum(turns)}


def _read(stored: bytes | None) -> Entry | None:
    """Gateways of different releases may share a store."""
    with suppress(msgspec.DecodeError):
        entry = _decode(stored or _AMBIGUOUS)
        return entry if entry.version == VERSION else None
    return None


def _is_unchanged(message: Message, entry: Entry) -> bool:
    has_same_prose = message.text == entry.text and message.reasoning in ("", entry.reasoning)
    return has_same_prose and are_same_calls(message.calls, entry.calls)


def _reusable_ids(reply: ReplyResult, job: Job) -> list[int]:
    """None are, if they hold more than the client got, or stop where no turn can."""
    ids = list(reply.ids)
    if ids and ids[-1] in job.codec.end_ids:
        ids.pop()
    assert reply.outcome
    if reply.outcome.stop_reason is not None or not job.codec.end_ids.isdisjoint(ids) or reply.outcome.unknown_ids:
        return []
    if reply.outcome.finish_reason == "length" or "unfinished" in reply.outcome.calls:
        turn = reply.turn
        is_cut_in_text = turn.text and not turn.calls and job.codec.vocabulary.spell(ids).endswith(turn.text[-16:])
        return ids if is_cut_in_text and not turn.text.endswith("\ufffd") else []
    return ids
