"""Remembering each reply as the model wrote it, and finding it again in the history that a client sends back.

Clients send a turn back with less than the model wrote. They drop its reasoning and dump its arguments again, and they
never had its ids. So each reply is stored, and a later request gets back what was lost, under these rules:

1. The client's history is the truth. A turn is restored only if its text and calls mean what we gave, and its
   reasoning is either absent or ours. To trim them, or to fill in a tool's defaults, changes no meaning.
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

When turn 3 was written, `Recall.entries` stored it under call_b, with a digest of messages 0 to 2. Now `fetch` reads
call_a and call_b in one round trip. `restored` hashes the history in one pass. It finds both turns unchanged, and the
digest before each, and gives each its reasoning and its `Spelling`. The template renders those messages, and
`prompt/splicing.py` puts the model's own ids in place of the template's text.

Then the client redacts message 2. The digest before turn 1 is the same, so that turn is still restored. The digest
before turn 3 is not, so the prompt gets the bare call, and the card's number stays out. The next reply is stored with
the digest of the redacted history, and is restored from then on.

Reasoning is not in the digest, since it may come and go. But a client may edit it too. So a turn is also stored with a
mark of each earlier reasoning that was not ours, and is not restored behind one that it has never seen.

A turn also has its `Lineage`: its record and its replica. The last turn that is found gives that to the request, which
so returns to its cache, and whose record names the one that it continues. A request may also name the response
that it `follows`. That finds the lineage even if the turn is not found, or a summary has taken its place.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, Lineage, record_name
from tokenweir.generation.results import ReplyResult, Result
from tokenweir.memo import Memo
from tokenweir.memory.arguments import canonical_calls
from tokenweir.memory.keys import Gist, TurnKeys, digest_of, with_calls
from tokenweir.memory.stores import Store, StoreError
from tokenweir.model.ids import Ids
from tokenweir.prompt.conversation import Anchor, Conversation, Message, Spelling, Tool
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
    lineage: Lineage | None = None
    digest: bytes | None = None  # of the turn itself, which later histories then need not work out again


_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(StoredTurn).decode


class _Match(msgspec.Struct, frozen=True):
    """A message of a history, held against the turn that its keys have found."""

    turn: StoredTurn | None = None  # unless the client has edited it
    as_written: Message | None = None
    lineage: Lineage | None = None  # even if it has been edited, it is the same conversation


_NO_MATCH = _Match()


class Memory:
    """A store of turns, and what earlier requests have worked out about their messages. That decides nothing by itself.

    Each request reads the store anew, so a turn that has been deleted or has expired is not restored.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.gists: Memo[Gist] = Memo()
        self.matches: Memo[_Match] = Memo()


class Recall:
    """One request's dealings with remembered turns. Only `fetch` does I/O."""

    def __init__(self, memory: Memory, pool: Pool, request: GenerationRequest, conversation: Conversation) -> None:
        self._memory = memory
        self._pool = pool
        self._request = request
        self._conversation = conversation
        self._keys = TurnKeys(
            request.owner, pool, request.cache_salt, conversation, memory.gists, memory.store.outlives_process
        )
        self._history: bytes | None = None  # the digest of all the messages, once they have been gone through
        self._foreign_reasoning: list[bytes] = []

        answered = conversation.messages
        if conversation.ending == "continue":
            answered = answered[:-1]
        self._keys_at = {
            position: self._keys.of(position, message)
            for position, message in enumerate(answered)
            if message.role == "assistant"
        }
        self._followed_key = b""
        if request.follows:
            self._followed_key = self._keys.of_lineage(record_name(request.follows, 0))

    @property
    def has_turns(self) -> bool:
        return bool(self._keys_at or self._followed_key)

    async def fetch(self) -> Mapping[bytes, bytes]:
        """What is stored for the turns, by its key."""
        keys = [key for keys in self._keys_at.values() for key in keys]
        if self._followed_key:
            keys.append(self._followed_key)
        with suppress(StoreError):
            values = await self._memory.store.get(keys)
            return {key: value for key, value in zip(keys, values, strict=True) if value}
        return {}

    def restored(self, fetched: Mapping[bytes, bytes]) -> GenerationRequest:
        """The request, with the reasoning and the spelling of each turn that came back unchanged."""
        sent = self._conversation.messages
        gists = self._keys.gists
        messages = list(sent)
        history = sha256(msgspec.json.encode(self._conversation.documents))
        foreign: set[bytes] = set()
        unchecked = []
        continues = None
        for position, message in enumerate(sent):
            match = _NO_MATCH
            if position in self._keys_at:
                match = self._match(message, self._keys_at[position], fetched)
            turn = match.turn
            continues = match.lineage or continues
            if turn and match.as_written and _has_same_past(turn, history.digest(), foreign):
                messages[position] = match.as_written
                if turn.history is None and (turn.calls or foreign):  # otherwise its key has checked its past
                    unchecked.append(position)
            elif reasoning := message.reasoning.strip():
                foreign.add(sha256(_encode(reasoning)).digest()[:8])

            # A turn that is known counts as we gave it. So the digest holds even if a tool's defaults change.
            if turn and turn.digest and _is_bare(message):
                history.update(turn.digest)
            elif turn:
                history.update(with_calls(gists[position].digest, turn.calls))
            else:
                history.update(gists[position].with_calls)

        for position in self._not_proven(messages, unchecked):
            if messages[position].reasoning.strip() != sent[position].reasoning.strip():
                messages[position] = sent[position]
        if followed := fetched.get(self._followed_key):
            with suppress(msgspec.DecodeError):
                continues = msgspec.msgpack.decode(followed, type=Lineage)
        self._history = history.digest()
        self._foreign_reasoning = sorted(foreign)
        return replace(self._request, source=replace(self._conversation, messages=messages), continues=continues)

    def entries(self, result: Result, lineages: Sequence[Lineage]) -> dict[bytes, bytes]:
        """What there is to remember of a job's replies."""
        if self._conversation.ending != "reply":  # the turn that comes back would be more than the reply
            return {}
        if self._history is None:
            self.restored({})
        job = result.job
        anchor = anchor_of(job.prompts[0].rendering)
        position = len(self._conversation.messages)
        entries: dict[bytes, bytes] = {}
        for reply, lineage in zip(result.replies, lineages, strict=True):
            if self._request.may_be_followed:
                entries[self._keys.of_lineage(lineage.record)] = _encode(lineage)
            turn = reply.turn
            spelling = spelling_of(reply, anchor, job)
            past = self._history, self._foreign_reasoning
            digest = with_calls(digest_of(Message("assistant", turn.text)), turn.calls)
            stored = StoredTurn(VERSION, turn.reasoning, turn.text, turn.calls, spelling, *past, lineage, digest)
            entry = _encode(stored)
            # The client may send it back with its reasoning or without.
            for reasoning in ("", turn.reasoning):
                key = self._keys.of(position, Message("assistant", turn.text, reasoning, turn.calls))[0]
                other = entries.setdefault(key, entry)
                if other is not entry and not _is_same_reply(other, entry):
                    entries[key] = _AMBIGUOUS
        return entries

    def _match(self, message: Message, keys: list[bytes], fetched: Mapping[bytes, bytes]) -> _Match:
        found = [fetched[key] for key in keys if key in fetched]
        if not found:
            return _NO_MATCH
        if not (self._keys.is_long and _is_bare(message)):
            return _match_of(message, _one_turn(found), self._keys.tools)
        hint = self._keys.memo_scope, keys[0]
        match = self._memory.matches.find(hint, (message, found))
        if match is None:
            match = _match_of(message, _one_turn(found), self._keys.tools)
            characters = message.characters + 2 * sum(map(len, found))  # as it is stored, and as it was read
            self._memory.matches.keep(hint, (message, found), match, characters)
        return match

    def _not_proven(self, messages: list[Message], positions: list[int]) -> list[int]:
        """Which of these turns, stored with no digest, may come after an edit.

        Those that have ids also have the anchor of their prompt, so that prompt is rendered again. If it is the same,
        that proves the turn and all before it. Usually the last one's is. Otherwise a few more renderings find the
        first that differs. A prompt with an image always does, since an image's mark differs in each process.
        """
        anchors = {position: spelling.after for position in positions if (spelling := messages[position].spelling)}

        def differs(position: int) -> bool:
            before = replace(self._conversation, messages=messages[:position], ending="reply")
            before = replace(before, cache_scope=self._request.cache_scope)
            try:
                prompt = self._pool.codec.render(before, self._pool.context_length, self._pool.vision)
            except RequestError:
                return True
            return anchor_of(prompt.rendering) != anchors[position]

        proven = list(anchors)
        if proven and differs(proven[-1]):
            del proven[bisect_left(proven, True, key=differs) :]
        last_proven = max(proven, default=-1)
        return [position for position in positions if position > last_proven]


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


def _one_turn(found: list[bytes]) -> StoredTurn | None:
    """The turn that a message's keys have found, unless they found replies that differ."""
    for other in found[1:]:
        if not _is_same_reply(other, found[0]):
            return None
    return _read(found[0])


def _match_of(message: Message, turn: StoredTurn | None, tools: Sequence[Tool]) -> _Match:
    if turn is None:
        return _NO_MATCH
    if not _is_unchanged(message, turn, tools):
        return _Match(lineage=turn.lineage)
    return _Match(turn, _as_written(message, turn), turn.lineage)


def _is_same_reply(stored: bytes | None, entry: bytes) -> bool:
    """Whatever each says of its past and of where it came from."""
    old = _read(stored)
    new = _read(entry)
    if old is None or new is None:
        return False
    old = replace(old, history=new.history, foreign_reasoning=new.foreign_reasoning)
    return replace(old, lineage=new.lineage, digest=new.digest) == new


def _is_bare(message: Message) -> bool:
    """Whether it holds only what a reply can."""
    return message.name is None and not (message.parts or message.added_tools)


def _is_unchanged(message: Message, turn: StoredTurn, tools: Sequence[Tool]) -> bool:
    if message.text.strip() != turn.text.strip():
        return False
    if message.reasoning.strip() not in ("", turn.reasoning.strip()):
        return False
    if are_same_calls(message.calls, turn.calls):
        return True
    return canonical_calls(message.calls, tools) == canonical_calls(turn.calls, tools)


def _as_written(message: Message, turn: StoredTurn) -> Message:
    """The message as the model wrote it. Its calls keep the client's ids, which their results name."""
    calls = [replace(call, arguments=own.arguments) for call, own in zip(message.calls, turn.calls, strict=True)]
    return replace(
        message, text=turn.text, reasoning=turn.reasoning, calls=calls, spelling=turn.spelling, is_recalled=True
    )


def _has_same_past(turn: StoredTurn, history: bytes, foreign_reasoning: set[bytes]) -> bool:
    if turn.history is None:
        return True
    return turn.history == history and foreign_reasoning.issubset(turn.foreign_reasoning)


def spelling_of(reply: ReplyResult, anchor: Anchor, job: Job) -> Spelling | None:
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
    if reply.outcome.stop_reason is not None:
        return []
    if reply.outcome.unknown_ids or not job.codec.end_ids.isdisjoint(ids):
        return []
    if reply.outcome.finish_reason == "length" or "unfinished" in reply.outcome.calls:
        turn = reply.turn
        is_cut_in_text = turn.text and not turn.calls and job.codec.vocabulary.spell(ids).endswith(turn.text[-16:])
        if not is_cut_in_text or turn.text.endswith("\ufffd"):
            return []
    return ids
