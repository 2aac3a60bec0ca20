"""The stream that a client of the chat route gets, with the token view in frames of its own between the chunks."""

from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from tokenweir.api.chat.encoder import ChatEncoder
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.exchange import Exchange
from tokenweir.api.intake import Intake
from tokenweir.api.wire import data_frame
from tokenweir.generation.job import Job
from tokenweir.generation.steps import Step
from tokenweir.generation.token_view.live import LiveView
from tokenweir.generation.token_view.tokens import prompt_tokens


class InspectedRequest(ChatRequest):
    n: Annotated[int, Field(ge=1, le=1)] = 1


class InspectedEncoder(ChatEncoder):
    """Making one shows the whole prompt, which may take a moment."""

    def __init__(self, request: InspectedRequest, job: Job) -> None:
        super().__init__(request, job, "streamed")
        vocabulary = job.model.codec.vocabulary
        self._prompt = data_frame({"prompt": prompt_tokens(vocabulary, job.prompts[0].ids)})
        self._view = LiveView(vocabulary)

    def start(self) -> bytes:
        return self._prompt + super().start()

    def step(self, step: Step) -> bytes:
        start, tokens = self._view.follow(step)
        return (data_frame({"start": start, "tokens": tokens}) if tokens else b"") + super().step(step)


async def chat(request: Request) -> Response:
    intake = Intake(request)
    intake.gateway.traffic.check_room(1)
    asked = await intake.read(InspectedRequest)
    job = await intake.job(asked)
    encoder = await intake.work(InspectedEncoder, asked, job)
    return Exchange(intake.gateway, intake.record, job, encoder, is_streamed=True)
