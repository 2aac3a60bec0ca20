"""vLLM's gRPC service, which is how smg exchanges token ids. The field numbers are those of `vllm_engine.proto`."""

import asyncio
from collections.abc import Callable

from benchmarks.speed import HOST
from benchmarks.speed.model import CONTEXT_LENGTH, NAME, Model
from benchmarks.speed.upstream.engine import Stream
from benchmarks.speed.upstream.http2 import Call, Connection
from benchmarks.speed.workload import Reply

SERVICE = "/vllm.grpc.engine.VllmEngine/"


class VllmGrpc:
    def events(self, reply: Reply, start: int, stop: int) -> bytes:
        messages = [_chunk(reply.ids[at], count=at + 1) for at in range(start, stop)]
        if stop == len(reply):
            messages.append(_complete(count=stop))
        return b"".join(map(_framed, messages))

    async def listen(self, model: Model, admit: Callable[[Stream], None]) -> tuple[asyncio.Server, str]:
        answers = {
            "HealthCheck": _field(1, True),
            "GetModelInfo": _model_info(model),
            "GetServerInfo": _field(5, "vllm-grpc"),
            "GetLoads": b"",
            "Abort": b"",
        }

        def serve(call: Call) -> None:
            method = call.path.removeprefix(SERVICE)
            if method == "Generate":
                admit(call)
            elif method in answers:
                call.send(_framed(answers[method]), last=True)
            else:
                call.refuse()

        server = await asyncio.get_running_loop().create_server(lambda: Connection(serve), HOST, 0)
        return server, f"grpc://{HOST}:{server.sockets[0].getsockname()[1]}"


def _chunk(token: int, count: int) -> bytes:
    return _field(1, _field(1, _varint(token)) + _field(3, count))


def _complete(count: int) -> bytes:
    return _field(2, _field(2, "stop") + _field(4, count))


def _model_info(model: Model) -> bytes:
    return b"".join(
        [
            _field(1, str(model.folder)),  # model_path
            _field(2, True),  # is_generation
            _field(3, CONTEXT_LENGTH),
            _field(4, len(model.vocabulary)),
            _field(6, NAME),
            _field(7, str(model.folder)),  # tokenizer_path
            _field(10, _varint(model.end_id)),
        ]
    )


def _framed(message: bytes) -> bytes:
    return len(message).to_bytes(5) + message  # the first byte, zero, says that it is not compressed


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
