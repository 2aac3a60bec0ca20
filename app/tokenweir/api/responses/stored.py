"""The Responses API's state.

A response is stored in three parts, so that a request reads only what goes into its prompt. A chain needs each link's
input and output, and a reference needs one of the two. The rest, with its tools, instructions and metadata, is read
only when the response itself is asked for. In version 1 that part held the other two as well.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace
from pydantic import Field

from tokenweir.api.responses.encoder import item_id
from tokenweir.api.responses.request import ResponsesRequest, is_input_id, response_id_in
from tokenweir.api.wire import Json, State, Wire, page_of, validate
from tokenweir.errors import RequestError
from tokenweir.memo import Memo
from tokenweir.memory.keys import TurnKeys
from tokenweir.memory.stores import Store, StoreError
from tokenweir.prompt.conversation import Conversation

VERSION = 2
_READ_AT_ONCE = 8  # entries, so that the limit on bytes is heeded in time

Part = Literal["response", "input", "output"]
_PARTS: tuple[Part, ...] = ("response", "input", "output")


class StoredPart(msgspec.Struct, frozen=True, omit_defaults=True):
    """One part of a response, as it is stored."""

    version: int
    items: list[Json] = []
    previous_id: str | None = None  # in the output
    turn_keys: list[bytes] = []  # in the output and the response: where the same reply is remembered as a turn
    response: Json = {}  # with an empty `output`
    input: list[Json] = []  # only in version 1


class _Page(Wire):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class StoredResponses(State):
    """One caller's responses. With no store, none is ever found. `max_bytes` bounds what one request may read."""

    async def load(self, asked: ResponsesRequest) -> ResponsesRequest:
        """The request with all the stored items that it names."""
        references = {at: str(item.get("id")) for at, item in enumerate(asked.input) if _is_reference(item)}
        if self._store is None:
            asked = asked.model_copy(update={"store": False})
        if not (references or asked.previous_response_id):
            return asked
        earlier = await self._chain(asked.previous_response_id)
        known = await self._items_beside(references.values())
        resolved = list(asked.input)
        for position, name in references.items():
            if name not in known:
                raise self._not_found(f"the item {name[:100]!r}", 404, f"input[{position}]", "item_not_found")
            resolved[position] = known[name]
        return asked.with_stored(earlier, resolved)

    async def keep(self, asked: ResponsesRequest, answer: Json, turn_keys: Sequence[bytes]) -> Json:
        """`turn_keys` are those of the same reply as a turn, which is deleted with the response."""
        if not (asked.store and self._store):
            return answer
        turns = list(turn_keys)
        items = [_as_stored(item, answer["id"], position) for position, item in enumerate(asked.input)]
        parts: dict[Part, StoredPart] = {
            "response": StoredPart(VERSION, response=answer | {"output": []}, turn_keys=turns),
            "input": StoredPart(VERSION, items),
            "output": StoredPart(VERSION, answer["output"], asked.previous_response_id, turns),
        }
        entries = {self._key(answer["id"], name): msgspec.json.encode(part) for name, part in parts.items()}
        try:
            await self._store.put(entries, owner=self._owner)
        except StoreError:
            return answer | {"store": False}
        return answer

    async def retrieve(self, parameters: Mapping[str, str]) -> Json:
        if parameters.get("stream") == "true":
            raise RequestError("a stored response cannot be streamed", param="stream")
        return await self.get(parameters["id"])

    async def list_input_items(self, parameters: Mapping[str, str]) -> Json:
        page = validate(dict(parameters), _Page)
        items = await self.input_items(parameters["id"])
        if page.order == "desc":
            items.reverse()
        ids = [item["id"] for item in items]
        start = 0
        if page.after in ids:
            start = ids.index(page.after) + 1
        elif page.after:
            raise RequestError("`after` is not the id of one of these items", param="after")
        return page_of(items[start : start + page.limit], has_more=start + page.limit < len(items))

    async def get(self, response_id: str) -> Json:
        """The response as its client got it."""
        rest, output = await self._parts([(response_id, "response"), (response_id, "output")])
        if rest is None or output is None:
            raise self._no_such_response(response_id)
        await self._renew([self._key(response_id, "input")])
        return rest.response | {"output": output.items}

    async def input_items(self, response_id: str) -> list[Json]:
        """All that the model was given, with the items of the responses before it."""
        given, output = await self._parts([(response_id, "input"), (response_id, "output")])
        if given is None or output is None:
            raise self._no_such_response(response_id)
        await self._renew([self._key(response_id, "response")])
        return await self._chain(output.previous_id) + given.items

    async def delete(self, parameters: Mapping[str, str]) -> Json:
        """Delete all that is left of a response, and its turn."""
        response_id = parameters["id"]
        if self._store is None:
            raise self._no_such_response(response_id)
        keys = [self._key(response_id, part) for part in _PARTS]
        parts = list(filter(None, map(_read, await self._store.get(keys))))
        if not parts:
            raise self._no_such_response(response_id)
        turn_keys = {key for part in parts for key in part.turn_keys}
        if parts[0].version == 1:
            turn_keys.update(await self._turn_keys_of_version_1(parts[0]))
        await self._store.delete(*turn_keys, *keys, owner=self._owner)
        return {"id": response_id, "object": "response", "deleted": True}

    async def _chain(self, response_id: str | None) -> list[Json]:
        """The items of a response and of those before it, oldest first. Every link is renewed, so none is lost."""
        links: list[list[Json]] = []
        unread = []
        while response_id:
            given, output = await self._parts([(response_id, "input"), (response_id, "output")])
            if given is None or output is None:
                subject = f"the previous response {response_id[:100]!r}"
                if links:
                    subject = f"the earlier response {response_id[:100]!r}"
                raise self._not_found(subject, 400, "previous_response_id", "previous_response_not_found")
            links.append(given.items + output.items)
            unread.append(self._key(response_id, "response"))
            response_id = output.previous_id
        await self._renew(unread)
        return [item for link in reversed(links) for item in link]

    async def _items_beside(self, item_ids: Iterable[str]) -> dict[str, Json]:
        """By their ids, the items of the parts that hold these."""
        homes: set[tuple[str, Part]] = set()
        for name in item_ids:
            response_id = response_id_in(name)
            if response_id and is_input_id(name):
                homes.add((response_id, "input"))
            elif response_id:
                homes.add((response_id, "output"))
        wanted = list(homes)
        known = {}
        for start in range(0, len(wanted), _READ_AT_ONCE):
            for part in filter(None, await self._parts(wanted[start : start + _READ_AT_ONCE])):
                known.update({item["id"]: item for item in part.items if isinstance(item["id"], str)})
        # A response is renewed whole, or it would outlive some of its parts.
        await self._renew([self._key(response_id, part) for response_id, _ in homes for part in _PARTS])
        return known

    async def _parts(self, wanted: list[tuple[str, Part]]) -> list[StoredPart | None]:
        if self._store is None:
            return [None] * len(wanted)
        stored = await self._store.get([self._key(*each) for each in wanted])
        parts = []
        for (response_id, name), value in zip(wanted, stored, strict=True):
            part = _read(value)
            if value is None and name != "response":
                part = await self._part_of_version_1(self._store, response_id, name)
            if part:
                self._count(part.items)
            parts.append(part)
        return parts

    async def _part_of_version_1(self, store: Store, response_id: str, name: Part) -> StoredPart | None:
        (value,) = await store.get([self._key(response_id, "response")])
        whole = _read(value)
        if whole is None or whole.version != 1:
            return None
        if name == "input":
            return StoredPart(VERSION, whole.input)
        return StoredPart(VERSION, whole.response["output"], whole.response["previous_response_id"])

    async def _turn_keys_of_version_1(self, whole: StoredPart) -> list[bytes]:
        """It does not name its turn, so the keys are worked out from as much of its request as it holds."""
        response = whole.response
        try:
            pool = self._catalog.look_up(response["model"]).pool()
        except RequestError as error:
            if error.status >= 500:  # the model may yet load, so the client is to try again
                raise
            return []
        if call_ids := [item["call_id"] for item in response["output"] if "call_id" in item]:
            return [TurnKeys(self._owner, pool, None, Conversation([]), Memo(), may_be_older=True).of_call(call_ids[0])]
        try:
            earlier = await self._chain(response["previous_response_id"])
            items = whole.input + response["output"]
            fields = {"input": items, "instructions": response["instructions"], "tools": response["tools"]}
            conversation = validate(fields, ResponsesRequest).with_stored(earlier, items).read_conversation()
        except StoreError:
            raise
        except RequestError:  # what came before it is gone
            return []
        *before, turn = conversation.messages
        keys = TurnKeys(self._owner, pool, None, conversation, Memo(), may_be_older=True)
        return keys.of(len(before), turn) + keys.of(len(before), replace(turn, reasoning=""))

    async def _renew(self, keys: list[bytes]) -> None:
        if self._store:
            await self._store.renew(keys)

    def _count(self, items: list[Json]) -> None:
        self.bytes_read += len(msgspec.json.encode(items))
        if self.bytes_read > self._max_bytes:
            message = f"the stored history is over the limit of {self._max_bytes} bytes (max_body_bytes)"
            raise RequestError(message, status=413, code="request_too_large")

    def _key(self, response_id: str, part: Part) -> bytes:
        return sha256(msgspec.msgpack.encode((part, self._owner, response_id))).digest()

    def _no_such_response(self, response_id: str) -> RequestError:
        return self._not_found(f"the response {response_id[:100]!r}", 404, None, "response_not_found")

    def _not_found(self, subject: str, status: int, param: str | None, code: str) -> RequestError:
        cause = "it was not stored, was deleted, or has expired"
        if self._store is None:
            cause = "this gateway's `store` is off"
        message = f"{subject} was not found: {cause}. Send the whole history as `input`"
        return RequestError(message, status=status, param=param, code=code)


def _read(stored: bytes | None) -> StoredPart | None:
    with suppress(msgspec.DecodeError):
        part = msgspec.json.decode(stored or b"", type=StoredPart)
        if part.version <= VERSION:
            return part
    return None


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _as_stored(item: Json, response_id: str, position: int) -> Json:
    """An input item in the full form in which it is listed."""
    kind = item.get("type") or "message"
    full = {**item, "type": kind, "status": item.get("status") or "completed"}
    full["id"] = item.get("id") or item_id(response_id, kind, f"i{position}")
    if kind == "message" and isinstance(item.get("content"), str):
        part: Json = {"type": "input_text"}
        if item.get("role") == "assistant":
            part = {"type": "output_text", "annotations": []}
        full["content"] = [part | {"text": item["content"]}]
    return full
