"""How the next prompt will start, whatever the user says next."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tokenweir.errors import RequestError
from tokenweir.model.images import Vision
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.renderer import RenderedPrompt

Render = Callable[[Conversation, int | None, Vision], RenderedPrompt]
# One starts with a line break, which may merge with the end of the user's header into another token.
_NEXT_MESSAGES = ("Yes", "\n\n1")


def next_prefix(render: Render, conversation: Conversation, vision: Vision = Vision()) -> Sequence[int]:
    """The ids that a prompt starts with when a user's message follows this conversation's last, finished turn.

    There are none if the prompt would hold images, whose ids only the server knows, or if the template refuses.
    """
    prompts = []
    for text in _NEXT_MESSAGES:
        messages = [*conversation.messages, Message("user", text)]
        try:
            prompt = render(replace(conversation, messages=messages, ending="reply", answer_schema=None), None, vision)
        except RequestError:
            return []
        if prompt.images:
            return []
        prompts.append(list(prompt.ids))
    one, other = prompts
    differences = (position for position, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return one[: next(differences, 0)]
