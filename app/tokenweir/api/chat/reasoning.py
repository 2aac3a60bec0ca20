"""The other ways in which a client can ask to be sent the reasoning."""

from typing import Literal

from tokenweir.decoding.events import Event, Reasoning, Text
from tokenweir.decoding.format import Delimiters, written
from tokenweir.generation.steps import Scored, Step

ReasoningStyle = Literal["streamed", "at once", "in content", "hidden"]


class ReasoningRestyler:
    """For one reply."""

    def __init__(self, style: ReasoningStyle, markers: Delimiters) -> None:
        self._style, self._markers = style, markers
        self._run: list[Reasoning] = []

    def restyle(self, step: Step) -> Step:
        pairs: list[tuple[Event, list[Scored]]] = []
        for position, event in enumerate(step.events):
            if isinstance(event, Reasoning):
                opener = "" if self._run else written(self._markers.open)
                pairs += [(Text(event.tokens, opener + event.text), [])] if self._style == "in content" else []
                self._run.append(event)
            else:
                pairs += [*self._end_run(), (event, step.logprobs[position] if step.logprobs else [])]
        if step.outcome:
            pairs += self._end_run()
        logprobs = None if step.logprobs is None else [scored for _, scored in pairs]
        return Step(step.choice, [event for event, _ in pairs], step.ids, logprobs, step.outcome)

    def _end_run(self) -> list[tuple[Event, list[Scored]]]:
        run, self._run = self._run, []
        if not run or self._style == "hidden":
            return []
        if self._style == "in content":
            return [(Text(run[-1].tokens, written(self._markers.close)), [])]
        return [(Reasoning(range(run[0].tokens.start, run[-1].tokens.stop), "".join(part.text for part in run)), [])]
