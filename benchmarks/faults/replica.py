"""A model server that plays its part in each scenario. Prints its port, and serves until its input closes."""

import sys
from collections import deque

from benchmarks.faults.scenario import Scenario
from tests.support.fake_server import FakeServer, Fault
from tests.support.fake_wires import Asked

SECONDS_PER_EVENT = 0.005
TOKENS_PER_EVENT = {"vllm": 3, "sglang": 8, "sglang-incremental": 5, "llamacpp": 1}


class Replica(FakeServer):
    def reset(self) -> None:
        super().reset()
        self.asked = deque(maxlen=0)
        self.per_event, self.pause = TOKENS_PER_EVENT[self.kind], SECONDS_PER_EVENT
        self.model = lambda asked: self.rest_of(self._scenario(asked).reply_ids(), asked)

    def fault_for(self, asked: Asked) -> Fault | None:
        return self._scenario(asked).fault(self.kind, len(self.model(asked)))

    def _scenario(self, asked: Asked) -> Scenario:
        return Scenario.of_prompt(self.vocabulary.spell(asked.prompt))


if __name__ == "__main__":
    kind, folder, port = sys.argv[1:]
    with Replica(kind, folder, port=int(port)) as replica:
        print(replica.port, flush=True)
        sys.stdin.read()
