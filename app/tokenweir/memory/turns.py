"""Remembering each reply as the model wrote it, and finding it again in the history that a client sends back.

Clients send a turn back with less than the model wrote. They drop its reasoning and dump its arguments again, and they
never had its ids. So each reply is stored, and a later request gets back what was lost, under these rules:

1. The client's history is the truth. A turn is restored only if its text and calls are as we gave them, and its
   reasoning is either absent or ours.
2. Reasoning may quote anything before it. So a turn is restored only while the messages and documents before it are
   unchanged too. To drop reasoning, to send it back or to dump arguments again is no change.
3. A turn with calls is found by the id that we gave its first call. Any other is found by all that its prompt was made
   of, its text, and its reasoning if the client sent that. Callers may share a key, so nothing weaker may find one.
4. If replies that differ claim one key, it finds neither.
5. A store that fails costs only the recall.

Take a tool loop, as the client has it at its fourth request:

    0 user       Pay Bob.
    1 assistant  call_a: find_card()
    2 tool       4111 1111
    3 assistant  call_b: pay(to="Bob")      its reasoning was "The card is 4111 1111."
    4 tool       Paid.

When turn 3 was written, `Recall.entries` stored it under call_b, with a digest of messages 0 to 2. Now `Recall` hashes
the history in one pass, and notes the digest before each turn. `fetch` reads call_a and call_b in one round trip.
`restored` finds both turns and both digests unchanged, and gives each its reasoning and its `Spelling`. The template
renders those messages, and `prompt/splicing.py` puts the model's own ids in place of the template's text.

Then the client redacts message 2. The digest before turn 1 is the same, so that turn is still restored. The digest
before turn 3 is not, so the prompt gets the bare call, and the card's number stays out. The next reply is stored with
the digest of the redacted history, and is restored from then on.

Reasoning is not in the digest, since it may come and go. But a client may edit it too. So a turn is also stored with a
mark of each earlier reasoning that was not ours, and is not restored behind one that it has never seen.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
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


class StoredTurn(msgspec.Struct, frozen=True):
    """A remembered turn, as it is stored."""

    version: int
    reasoning: str
    text: str
    calls: list[ToolCall]
    spelling: Spelling | None
    history: bytes | None = None  # the digest of what came before it; 0.2.0 stored none
    foreign_reasoning: list[bytes] = []  # a mark of each reasoning before it that was not ours


def _number(text: str) -> int | float:
    """JavaScript dumps 1.0 as 1."""
    number = float(text)
    if number.is_integer():
        return int(number)
    return number


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(StoredTurn).decode
_parse_arguments = msgspec.json.Decoder(float_hook=_number).decode


class Recall:
    """One request's dealings with remembered turns. Only `fetch` does I/O."""

    def __init__(self, owner: bytes, pool: Pool, request: GenerationRequest, conversation: Conversation) -> None:
        self._pool = pool
        self._request = request
        self._conversation = conversation
        self._scope = _encode(("turn", owner, pool.model.name, pool.codec.fingerprint, request.cache_salt))
        self._key_hash = sha256()
        self._hashed = -1  # how many messages are in that, after the setting
        self._keys: dict[int, bytes] = {}  # of each turn, by its position
        self._histories: dict[int, bytes] = {}  # the digest of what comes before each turn, and before the reply
        self._foreign_reasoning: list[bytes] = []

        answered = conversation.messages
        if conversation.ending == "continue":
            answered = answered[:-1]
        history = sha256(msgspec.json.encode(conversation.documents))
        for position, message in enumerate(answered):
            if message.role == "assistant":
                self._keys[position] = self._key(position, message.text, message.reasoning, message.calls)
                self._histories[position] = history.digest()
            calls = [(call.name, _canonical(call.arguments)) for call in message.calls]
            history.update(_encode((message.role, message.name, message.text, calls, _images(message))))
        self._histories[len(answered)] = history.digest()

    @property
    def has_turns(self) -> bool:
        return bool(self._keys)

    async def fetch(self, store: Store) -> Sequence[bytes | None]:
        """What is stored for each turn."""
        with suppress(StoreError):
            return await store.get(list(self._keys.values()))
        return [None] * len(self._keys)

    def restored(self, fetched: Sequence[bytes | None]) -> GenerationRequest:
        """The request, with the reasoning and the spelling of each turn that came back unchanged."""
        sent = self._conversation.messages
        messages = list(sent)
        foreign: set[bytes] = set()
        undigested = []
        for position, stored in zip(self._keys, fetched, strict=True):
            message = sent[position]
            turn = _read(stored)
            if turn and _is_unchanged(message, turn) and _has_same_past(turn, self._histories[position], foreign):
                messages[position] = replace(
                    message, reasoning=turn.reasoning, spelling=turn.spelling, is_recalled=True
                )
                if turn.history is None and turn.calls:  # any other turn has its history in its key
                    undigested.append(position)
            elif message.reasoning:
                foreign.add(sha256(_encode(message.reasoning)).digest()[:8])
        for position in self._after_an_edit(messages, undigested):
            messages[position] = sent[position]
        self._foreign_reasoning = sorted(foreign)
        return replace(self._request, source=replace(self._conversation, messages=messages))

    def entries(self, result: Result) -> dict[bytes, bytes]:
        """What there is to remember of a job's replies."""
        if self._conversation.ending != "reply":  # the turn that comes back would be more than the reply
            return {}
        job = result.job
        anchor = anchor_of(job.prompts[0].rendering)
        position = len(self._conversation.messages)
        history = self._histories[position]
        entries: dict[bytes, bytes] = {}
        for reply in result.replies:
            turn = reply.turn
            spelling = _spelling(reply, anchor, job)
            entry = _encode(
                StoredTurn(VERSION, turn.reasoning, turn.text, turn.calls, spelling, history, self._foreign_reasoning)
            )
            # The client may send it back with its reasoning or without.
            for reasoning in ("", turn.reasoning):
                key = self._key(position, turn.text, reasoning, turn.calls)
                if entries.setdefault(key, entry) != entry:
                    entries[key] = _AMBIGUOUS
        return entries

    def _after_an_edit(self, messages: list[Message], positions: list[int]) -> list[int]:
        """Which of these turns, stored with no digest, come after an edit.

        Those that have ids also have the anchor of their prompt, so that prompt is rendered again. If the last one's is
        the same, so are all. Otherwise a few more renderings find the first that differs.
        """
        anchors = {position: spelling.after for position in positions if (spelling := messages[position].spelling)}
        # An image's mark differs in each process, and a remote tokenizer must not be waited for here.
        if not anchors or self._conversation.images or self._pool.codec.vocabulary.tokenizer.is_remote:
            return []

        def is_edited(position: int) -> bool:
            before = replace(self._conversation, messages=messages[:position], ending="reply")
            try:
                prompt = self._pool.codec.render(before, self._pool.context_length, self._pool.vision)
            except RequestError:
                return True
            return anchor_of(prompt.rendering) != anchors[position]

        anchored = list(anchors)
        if not is_edited(anchored[-1]):
            return []
        intact = anchored[: bisect_left(anchored, True, key=is_edited)]
        last_intact = max(intact, default=-1)
        return [position for position in positions if position > last_intact]

    def _key(self, position: int, text: str, reasoning: str, calls: Sequence[ToolCall]) -> bytes:
        """For a turn at this position. No call may be for an earlier one than the last was."""
        if calls:
            return sha256(self._scope + _encode(calls[0].id)).digest()
        self._hash_for_key(position)
        key = self._key_hash.copy()
        key.update(_encode((text, reasoning)))
        return key.digest()

    def _hash_for_key(self, count: int) -> None:
        """Only as far as it is needed, which in a tool loop is not at all. Stored keys depend on every byte of it."""
        conversation = self._conversation
        if self._hashed < 0:
            setting = conversation.tools, conversation.documents, conversation.template_kwargs
            self._key_hash.update(self._scope + msgspec.json.encode(setting))
            self._hashed = 0
        for message in conversation.messages[self._hashed : count]:
            said = message.role, message.name, message.text, message.calls, message.call_id, _images(message)
            self._key_hash.update(_encode(said))
        self._hashed = count


async def remember(store: Store, entries: dict[bytes, bytes], owner: bytes) -> None:
    """A key under which replies that differ have been stored finds neither."""
    with suppress(StoreError):
        known = await store.put(entries, owner=owner)
        contested = []
        for key, old in zip(entries, known, strict=True):
            if old not in (None, _AMBIGUOUS) and not _is_same_reply(old, entries[key]):
                contested.append(key)
        await store.put(dict.fromkeys(contested, _AMBIGUOUS), overwrite=True, owner=owner)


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


def _read(stored: bytes | None) -> StoredTurn | None:
    """Gateways of different releases may share a store."""
    with suppress(msgspec.DecodeError):
        turn = _decode(stored or _AMBIGUOUS)
        if turn.version == VERSION:
            return turn
    return None


def _is_same_reply(stored: bytes | None, entry: bytes) -> bool:
    """Whatever each says of its past, which 0.2.0 left out."""
    old = _read(stored)
    new = _read(entry)
    if old is None or new is None:
        return False
    return replace(old, history=new.history, foreign_reasoning=new.foreign_reasoning) == new


def _images(message: Message) -> list[object]:
    return [part.base64 for part in message.parts if not isinstance(part, str)]


def _canonical(arguments: str) -> bytes | str:
    """The same for all the ways to dump one value. Arguments that are no JSON stay as they are."""
    try:
        return msgspec.json.encode(_parse_arguments(arguments), order="sorted")
    except (ValueError, RecursionError):
        return arguments


def _is_unchanged(message: Message, turn: StoredTurn) -> bool:
    has_same_prose = message.text == turn.text and message.reasoning in ("", turn.reasoning)
    return has_same_prose and are_same_calls(message.calls, turn.calls)


def _has_same_past(turn: StoredTurn, history: bytes, foreign_reasoning: set[bytes]) -> bool:
    if turn.history is None:
        return True
    return turn.history == history and foreign_reasoning.issubset(turn.foreign_reasoning)


def _spelling(reply: ReplyResult, anchor: Anchor, job: Job) -> Spelling | None:
    ids = _reusable_ids(reply, job)
    if not ids:
        return None
    return Spelling(anchor, Ids.of(ids).items, len(ids), job.codec.vocabulary.spell(ids))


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
        if not is_cut_in_text or turn.text.endswith("\ufffd"):
            return []
    return ids
