"""Server-sent events, split on bytes: U+2028 ends a line of text, but may stand inside an event."""

MAX_EVENT_BYTES = 1 << 27
_WITHOUT_DATA = (b":", b"\r", b"event:", b"id:", b"retry:")


class EventSplitter:
    def __init__(self) -> None:
        self.is_done = False
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The data of the events that are now whole. Any stray line is among them, so that it is not overlooked."""
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            lines[0] = b"".join((self._partial, lines[0]))
            self._partial.clear()
        if rest:
            self._partial += rest
            if len(self._partial) > MAX_EVENT_BYTES:
                raise ValueError("it has no end")
        events = []
        for line in filter(None, lines):
            if line[:5] == b"data:":
                events.append(line[5:])
            elif not line.startswith(_WITHOUT_DATA):
                events.append(line)
        if events and len(events[-1]) < 10 and events[-1].strip() == b"[DONE]":
            self.is_done = True
            events.pop()
        return events
