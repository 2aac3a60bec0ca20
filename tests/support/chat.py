"""Asking for a chat reply, and holding the answer to the SDK's types and to the stream's safe shape."""

import json
from dataclasses import dataclass, field

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.chat_model import HELLO

CHAT = "/v1/chat/completions"


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    raw_calls: list = field(default_factory=list)  # each a name, and its arguments as sent
    finish: str | None = None
    stop_reason: str | int | None = None
    usage: dict | None = None
    logprobs: list = field(default_factory=list)
    token_ids: list = field(default_factory=list)
    error: dict | None = None
    chunks: list = field(default_factory=list, compare=False, repr=False)

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.raw_calls]


def data_of(stream):
    """The JSON of each event in a stream's bytes."""
    lines = [line[6:] for line in stream.split(b"\n") if line.startswith(b"data: ")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def ask(client, messages=HELLO, stream=True, **fields):
    (answer,) = ask_many(client, messages, stream, **fields)
    return answer


def ask_many(client, messages=HELLO, stream=True, **fields):
    response = client.post(CHAT, json={"messages": messages, "stream": stream, **fields})
    assert response.status_code == 200, response.text
    return fold_stream(response.content) if stream else fold_whole(response.content)


def fold_whole(body):
    ChatCompletion.model_validate(whole := json.loads(body))
    answers = [Answer(usage=whole["usage"]) for _ in whole["choices"]]
    for answer, choice in zip(answers, whole["choices"], strict=True):
        _add(answer, choice, choice["message"])
    return answers


def refusal(client, status=400, messages=HELLO, route=CHAT, **fields):
    response = client.post(route, json={"messages": messages, **fields})
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def fold_stream(stream):
    assert stream.replace(b": ping\n\n", b"").endswith(b"data: [DONE]\n\n")
    answers, chunks = {}, data_of(stream)
    error = chunks.pop()["error"] if "error" in chunks[-1] else None
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)
        for choice in chunk["choices"]:
            assert ("role" in choice["delta"]) == (choice["index"] not in answers)
            _add(answers.setdefault(choice["index"], Answer(error=error, chunks=chunks)), choice, choice["delta"])
    for answer in answers.values():
        assert answer.finish or error
        answer.usage = chunks[-1].get("usage")
    return [answers[index] for index in sorted(answers)]


def _add(answer, choice, delta):
    assert answer.finish is None
    answer.text += delta.get("content") or ""
    answer.reasoning += delta.get("reasoning_content") or ""
    answer.finish, answer.stop_reason = choice["finish_reason"], choice.get("stop_reason")
    answer.logprobs += (choice.get("logprobs") or {}).get("content", [])
    answer.token_ids += choice.get("token_ids", [])
    for call in delta.get("tool_calls", ()):
        if "id" in call:
            assert call["type"] == "function" and call.get("index") in (None, len(answer.raw_calls))
            answer.raw_calls.append([call["function"]["name"], ""])
        else:
            assert call == {
                "index": len(answer.raw_calls) - 1,
                "function": {"arguments": call["function"]["arguments"]},
            }
        answer.raw_calls[-1][1] += call["function"]["arguments"]
