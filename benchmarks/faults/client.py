"""A client that keeps its connection from one request to the next, unless it leaves in the middle of a reply."""

import asyncio
import json

import httptools

from benchmarks.faults import HOST

API_KEY = "unlimited"
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: gateway\r\nX-Api-Key: %b\r\nContent-Length: %d\r\n\r\n%b"


class Response:
    """As much of one as has come."""

    def __init__(self) -> None:
        self.status, self.body, self.is_complete = 0, b"", False
        self.keeps_connection = False
        self.parser = httptools.HttpResponseParser(self)

    @property
    def has_lost_its_gateway(self) -> bool:
        """nginx then drops the connection, or answers with a page of its own if it has sent nothing yet."""
        return not self.is_complete or (self.status == 502 and self.body.startswith(b"<html>"))

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.is_complete = True
        self.keeps_connection = self.parser.should_keep_alive()


class Client:
    def __init__(self, port: int) -> None:
        self._port = port
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def ask(self, request: object, patience: float) -> Response | None:
        """None if the client's patience ran out first."""
        reader, writer = self._connection = self._connection or await asyncio.open_connection(HOST, self._port)
        body, response = json.dumps(request).encode(), Response()
        writer.write(REQUEST % (API_KEY.encode(), len(body), body))
        try:
            async with asyncio.timeout(patience):
                while not response.is_complete and (data := await reader.read(65_536)):
                    response.parser.feed_data(data)
        except TimeoutError:
            return None
        except ConnectionError:
            return response
        finally:
            if not response.keeps_connection:
                self.close()
        return response

    def close(self) -> None:
        if self._connection:
            self._connection[1].close()
        self._connection = None
