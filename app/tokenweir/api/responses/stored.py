"""The Responses API's state. Each entry has only its own items and the id before it, so a chain grows linearly."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from pydantic import Field

from tokenweir.api.responses.encoder import item_id, response_id_in
from tokenweir.api.responses.request import ResponsesRequest
from tokenweir.api.wire import Json, State, Wire, page_of, validate
from tokenweir.errors import RequestError
from tokenweir.memory.stores import StoreError

VERSION = 1
_READ_AT_ONCE = 8  # entries, so that the limit on bytes is heeded in time


class Entry(msgspec.Struct, frozen=True):
    """A response and its request's input, as they are stored."""

    version: int
    input: list[Json]
    response: Json

    @property
    def items(self) -> list[Json]:
        return [*self.input, *self.response["output"]]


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
        chain = await self._chain(asked.previous_response_id)
        home_ids = list(set(filter(None, map(response_id_in, references.values()))))
        homes = []
        for start in range(0, len(home_ids), _READ_AT_ONCE):
            homes += await self._entries(home_ids[start : start + _READ_AT_ONCE])
        known = {item.get("id"): item for entry in homes if entry for item in entry.items}
        resolved = list(asked.input)
        for position, name in references.items():
            if name not in known:
                raise self._not_found(f"the item {name[:100]!r}", 404, f"input[{position}]", "item_not_found")
            resolved[position] = known[name]
        return asked.with_stored([item for entry in chain for item in entry.items], resolved)

    async def keep(self, asked: ResponsesRequest, answer: Json, turn_keys: Sequence[bytes]) -> Json:
        if not (asked.store and self._store):
            return answer
        items = [_as_stored(item, answer["id"], position) for position, item in enumerate(asked.input)]
        try:
            await self._store.put({self._key(answer["id"]): msgspec.json.encode(Entry(VERSION, items, answer))})
        except StoreError:
            return answer | {"store": False}
        return answer

    async def retrieve(self, parameters: Mapping[str, str]) -> Json:
        if parameters.get("stream") == "true":
            raise RequestError("a stored response cannot be streamed", param="stream")
        return (await self.get(parameters["id"])).response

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

    async def get(self, response_id: str) -> Entry:
        (entry,) = await self._entries([response_id])
        if entry is None:
            raise self._no_such_response(response_id)
        return entry

    async def input_items(self, response_id: str) -> list[Json]:
        """All that the model was given, with the items of the responses before it."""
        entry = await self.get(response_id)
        chain = await self._chain(entry.response["previous_response_id"])
        return [*(item for earlier in chain for item in earlier.items), *entry.input]

    async def delete(self, parameters: Mapping[str, str]) -> Json:
        response_id = parameters["id"]
        if not (self._store and await self._store.delete(self._key(response_id))):
            raise self._no_such_response(response_id)

        return {"id": response_id, "object": "response", "deleted": True}

    async def _chain(self, response_id: str | None) -> list[Entry]:
        """Oldest first. To read it renews every link, so that a chain in use does not lose its start."""
        chain: list[Entry] = []
        while response_id:
            (entry,) = await self._entries([response_id])
            if entry is None:
                subject = f"the {'earlier' if chain else 'previous'} response {response_id[:100]!r}"
                raise self._not_found(subject, 400, "previous_response_id", "previous_response_not_found")
            chain.append(entry)
            response_id = entry.response["previous_response_id"]
        return chain[::-1]

    async def _entries(self, response_ids: list[str]) -> list[Entry | None]:
        keys = list(map(self._key, response_ids))
        stored = await self._store.get(keys) if self._store else [None] * len(keys)
        entries = list(map(_read, stored))
        self.bytes_read += sum(len(msgspec.json.encode(entry.items)) for entry in entries if entry)
        if self.bytes_read > self._max_bytes:
            message = f"the stored history is over the limit of {self._max_bytes} bytes (max_body_bytes)"
            raise RequestError(message, status=413, code="request_too_large")
        return entries

    def _key(self, response_id: str) -> bytes:
        return sha256(msgspec.msgpack.encode(("response", self._owner, response_id))).digest()

    def _no_such_response(self, response_id: str) -> RequestError:
        return self._not_found(f"the response {response_id[:100]!r}", 404, None, "response_not_found")

    def _not_found(self, subject: str, status: int, param: str | None, code: str) -> RequestError:
        cause = "it was not stored, was deleted, or has expired" if self._store else "this gateway's `store` is off"
        message = f"{subject} was not found: {cause}. Send the whole history as `input`"
        return RequestError(message, status=status, param=param, code=code)


def _read(stored: bytes | None) -> Entry | None:
    with suppress(msgspec.DecodeError):
        entry = msgspec.json.decode(stored or b"", type=Entry)
        return entry if entry.version == VERSION else None
    return None


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _as_stored(item: Json, response_id: str, position: int) -> Json:
    """An input item in the full form in which it is listed."""
    kind = item.get("type") or "message"
    full = {**item, "type": kind, "status": item.get("status") or "completed"}
    full["id"] = item.get("id") or item_id(response_id, kind, f"i{position}")
    if kind == "message" and isinstance(item.get("content"), str):
        part = {"type": "output_text", "annotations": []} if item.get("role") == "assistant" else {"type": "input_text"}
        full["content"] = [part | {"text": item["content"]}]
    return full
