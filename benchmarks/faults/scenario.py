"""Everything about one request follows from the seed and its number, so clients and replicas agree without talking."""

import json
import re
from collections.abc import Sequence
from random import Random

from tests.support.chat_model import CLOCK, END, REPLY_HEADER, WEATHER, call, chat_vocabulary, thought
from tests.support.fake_server import Fault

FAULTS = ("cut", "stall", "garbage", "no finish", "error", 429, 500, 503)
FAULTS_PER_ATTEMPT = 0.3
TOOLS = [WEATHER, CLOCK]
STRICT_TOOLS = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
SCHEMA = {
    "type": "object",
    "properties": {"say": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["say"],
}
SCHEMA_NOTE = "Write your final answer as JSON alone, which must meet this JSON Schema:"
KINDS = {"plain": 55, "strict": 15, "json": 15, "loop": 15}  # with their weights
RESULT = "Done."
# The keys with limits ask these, and no scenario's question.
ENDLESS_QUESTION = "Take your time."
SHORT_QUESTION = "Count to ten."
SHORT_REPLY = "One, two, three, four, five, six, seven, eight, nine, ten."
WORDS = ("weir", "river", "naïve", "🦜", "🌊🌊", "👩‍🔬", "堰", "ποτάμι", '"quoted"', "back\\slash", "a<b", "x\u2028y")


class Scenario:
    def __init__(self, seed: int, number: int) -> None:
        self.number = number
        self.question = f"Request {seed}/{number}"
        dice = Random(self.question)

        def phrase(words: int) -> str:
            return f"{number} {' '.join(dice.choices(WORDS, k=words))}"

        self.reasoning, self.text = f"{phrase(4)} 🤔", phrase(4)
        self.calls = [("get_weather", {"city": phrase(2)}), ("get_time", {"zone": phrase(1)})]
        (self.kind,) = dice.choices(list(KINDS), list(KINDS.values()))
        if self.kind == "json":
            self.text, self.calls = json.dumps({"say": self.text, "count": number}, ensure_ascii=False), []
        self.is_streamed = dice.random() < 0.7
        self.choices = 2 if dice.random() < 0.05 and self.kind != "loop" else 1
        self.is_doomed = dice.random() < 0.02  # every attempt fails, so only an error is right
        self.patience = dice.uniform(0, 1) if dice.random() < 0.1 else None  # seconds until the client leaves

    @classmethod
    def of_prompt(cls, prompt: str) -> "Scenario":
        ((seed, number),) = re.findall(r"Request (-?\d+)/(\d+)", prompt)
        return cls(int(seed), int(number))

    def request(self, call_ids: Sequence[str] = ()) -> dict[str, object]:
        """With `call_ids`, it is a loop's second turn, from a client that has dropped the reasoning."""
        messages: list[dict] = [{"role": "user", "content": self.question}]
        if call_ids:
            functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in self.calls]
            calls = [{"id": id, "function": function} for id, function in zip(call_ids, functions, strict=True)]
            messages.append({"role": "assistant", "content": self.text, "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": id, "content": RESULT} for id in call_ids]
        fields = {"messages": messages, "stream": self.is_streamed, "n": self.choices}
        if self.kind == "json":
            return fields | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
        return fields | {"tools": STRICT_TOOLS if self.kind == "strict" else TOOLS}

    def second_prompt_length(self, recalled_tokens: int | None) -> int:
        """With the first reply's own tokens, if memory has those."""
        encode = chat_vocabulary().tokenizer.encode
        results = "\n" + f"<|turn|>tool\n{RESULT}{END}\n" * len(self.calls) + REPLY_HEADER
        reply = recalled_tokens or len(encode(self._answer() + END))
        return len(self.prompt_ids()) + reply + len(encode(results))

    def prompt_ids(self) -> list[int]:
        """Spelled out, so that the gateway's own rendering is not the judge."""
        if self.kind == "json":
            turns = f"<|turn|>user\n{self.question}\n\n{SCHEMA_NOTE}\n{json.dumps(SCHEMA)}{END}\n"
        else:
            turns = f"<|turn|>system\nTools: {json.dumps(TOOLS)}{END}\n<|turn|>user\n{self.question}{END}\n"
        return chat_vocabulary().tokenizer.encode(turns + REPLY_HEADER)

    def reply_ids(self) -> list[int]:
        encode = chat_vocabulary().tokenizer.encode
        return encode(thought(self.reasoning)) + encode(self._answer() + END)

    def _answer(self) -> str:
        return self.text + "".join(f"\n{call(name, **arguments)}" for name, arguments in self.calls)

    def fault(self, replica: str, tokens_left: int) -> Fault | None:
        """What goes wrong when this replica is asked for the reply's last so many tokens."""
        dice = Random(f"{self.question} {replica} {tokens_left}")
        if self.is_doomed:
            return Fault(dice.choice(FAULTS), after=dice.randint(0, 5))
        if dice.random() < FAULTS_PER_ATTEMPT:
            return Fault(dice.choice(FAULTS), after=dice.randint(0, tokens_left))
        return None
