"""A model server that plays its part in each scenario. Prints its port, and serves until its input closes."""

import sys
from collections import deque
from pathlib import Path

from benchmarks.faults.scenario import ENDLESS_QUESTION, SHORT_QUESTION, SHORT_REPLY, Scenario
from tests.support.chat_model import END, REPLY_HEADER
from tests.support.fake_server import FakeServer, Fault
from tests.support.fake_wires import Asked

SECONDS_PER_EVENT = 0.005
TOKENS_PER_EVENT = {"vllm": 3, "sglang": 8, "sglang-incremental": 5, "llamacpp": 1}


class Replica(FakeServer):
    def reset(self) -> None:
        super().reset()
        self.asked = deque(maxlen=0)
        self.per_event, self.pause = TOKENS_PER_EVENT[self.kind], SECONDS_PER_EVENT
        self.model = self._rest_of_reply

    def _rest_of_reply(self, asked: Asked) -> list[int]:
        prompt = self.vocabulary.spell(asked.prompt)
        if ENDLESS_QUESTION in prompt or SHORT_QUESTION in prompt:
            return self.rest_of(self.encode(SHORT_REPLY + END), asked)
        return self.rest_of(Scenario.of_prompt(prompt).reply_ids(), asked)

    def fault_for(self, asked: Asked) -> Fault | None:
        prompt = self.vocabulary.spell(asked.prompt)
        if ENDLESS_QUESTION in prompt:
            return Fault("stall", after=1)
        if SHORT_QUESTION in prompt:
            return None
        scenario = Scenario.of_prompt(prompt)
        rest = self.model(asked)
        self._note_split(scenario, asked, rest)
        return scenario.fault(self.kind, len(rest))

    def _note_split(self, scenario: Scenario, asked: Asked, rest: list[int]) -> None:
        """llama.cpp cannot go on from inside a character, so a space that shares a token with one gets its own.

        Every replica looks for that, since llama.cpp may have been killed before it saw the request.
        """
        header = self.encode(REPLY_HEADER)
        start = len(asked.prompt) - asked.prompt[::-1].index(header[0]) - 1 + len(header)
        if (extra := len(asked.prompt) - start + len(rest) - len(scenario.reply_ids())) > 0:
            with Path(self.cards[0]["root"]).with_name(f"split-{scenario.number}").open("a") as notes:
                print(extra, file=notes)


if __name__ == "__main__":
    kind, folder, port = sys.argv[1:]
    with Replica(kind, folder, port=int(port)) as replica:
        print(replica.port, flush=True)
        sys.stdin.read()
