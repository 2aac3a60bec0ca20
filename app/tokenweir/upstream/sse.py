"""Server-sent events, split on bytes: U+2028 ends a line of text, but may stand inside an event."""

MAX_EVENT_BYTES = 1 << 27
_WITHOUT_DATA = (b":", b"\r", b"event:", b"id:", b"retry:")


class EventSplitter:
    def __init__(self) -> None:
        self.is_done = False
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The data of the events that are now whole. Any stray line is among them, so that it is not overlooked."""
        if self._partial or data[-1:] != b"\n":
            data = self._whole_lines(data)
        events = data[6:-2].split(b"\n\ndata: ")  # as servers write them
        if data[:6] != b"data: " or data[-2:] != b"\n\n" or b"\n" in b"".join(events):
            lines = filter(None, data.split(b"\n"))
            events = [line.removeprefix(b"data:") for line in lines if not line.startswith(_WITHOUT_DATA)]
        if events and len(events[-1]) < 10 and events[-1].strip() == b"[DONE]":
            self.is_done = True
            events.pop()
        return events

    def _whole_lines(self, data: bytes) -> bytes:
        if end := data.rfind(b"\n") + 1:
            lines = b"".join((self._partial, data[:end]))
            self._partial[:] = data[end:]
            return lines
        self._partial += data
        if len(self._partial) > MAX_EVENT_BYTES:
            raise ValueError("it has no end")
        return b""
