"""Everything about one request follows from the seed and its number, so clients and replicas agree without talking."""

import json
import re
from random import Random

from tests.support.chat_model import CLOCK, END, REPLY_HEADER, WEATHER, call, chat_vocabulary, thought
from tests.support.fake_server import Fault

FAULTS = ("cut", "stall", "garbage", "no finish", "error", 500, 503)
FAULTS_PER_ATTEMPT = 0.3
TOOLS = [WEATHER, CLOCK]
WORDS = ("weir", "river", "naïve", "🦜", "🌊🌊", "👩‍🔬", "堰", "ποτάμι", '"quoted"', "back\\slash", "a<b", "x\u2028y")


class Scenario:
    def __init__(self, seed: int, number: int) -> None:
        self.question = f"Request {seed}/{number}"
        dice = Random(self.question)

        def phrase(words: int) -> str:
            return f"{number} {' '.join(dice.choices(WORDS, k=words))}"

        self.reasoning, self.text = f"{phrase(4)} 🤔", phrase(4)
        self.calls = [("get_weather", {"city": phrase(2)}), ("get_time", {"zone": phrase(1)})]
        self.is_streamed = dice.random() < 0.7
        self.choices = 2 if dice.random() < 0.05 else 1
        self.is_doomed = dice.random() < 0.02  # every attempt fails, so only an error is right
        self.patience = dice.uniform(0, 1) if dice.random() < 0.1 else None  # seconds until the client leaves

    @classmethod
    def of_prompt(cls, prompt: str) -> "Scenario":
        ((seed, number),) = re.findall(r"Request (-?\d+)/(\d+)", prompt)
        return cls(int(seed), int(number))

    def request(self) -> dict[str, object]:
        messages = [{"role": "user", "content": self.question}]
        return {"messages": messages, "tools": TOOLS, "stream": self.is_streamed, "n": self.choices}

    def prompt_ids(self) -> list[int]:
        """Spelled out, so that the gateway's own rendering is not the judge."""
        turns = f"<|turn|>system\nTools: {json.dumps(TOOLS)}{END}\n<|turn|>user\n{self.question}{END}\n"
        return chat_vocabulary().tokenizer.encode(turns + REPLY_HEADER)

    def reply_ids(self) -> list[int]:
        calls = "".join(f"\n{call(name, **arguments)}" for name, arguments in self.calls)
        return chat_vocabulary().tokenizer.encode(thought(self.reasoning) + self.text + calls + END)

    def fault(self, replica: str, tokens_left: int) -> Fault | None:
        """What goes wrong when this replica is asked for the reply's last so many tokens."""
        dice = Random(f"{self.question} {replica} {tokens_left}")
        if self.is_doomed:
            return Fault(dice.choice(FAULTS), after=dice.randint(0, 5))
        if dice.random() < FAULTS_PER_ATTEMPT:
            return Fault(dice.choice(FAULTS), after=dice.randint(0, tokens_left))
        return None
