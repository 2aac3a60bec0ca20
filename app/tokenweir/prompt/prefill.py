"""Assistant text that a client wrote: a think block that leads it, and a last message that the reply continues."""

from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.decoding.format import Delimiters, Format, Spellings, spellings, written
from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.masking import secret_number

Render = Callable[[Conversation], str]


class Thought(Struct, frozen=True):
    reasoning: str
    answer: str | None  # none while the block is open


def leading_thought(text: str, block: Delimiters | None) -> Thought | None:
    if block is None:
        return None
    text, openers = text.lstrip(), _markers(block.open)
    if not text.startswith(openers):
        return None
    opener = next(filter(text.startswith, openers))
    text = text.removeprefix(opener).lstrip("\n")
    closer = min((closer for closer in _markers(block.close) if closer in text), key=text.index, default=None)
    if closer is None:
        return Thought(text, None)
    reasoning, _, answer = text.partition(closer)
    return Thought(reasoning.rstrip("\n"), answer.lstrip("\n"))


def with_thought_as_reasoning(message: Message, block: Delimiters | None) -> Message:
    if message.role != "assistant":
        return message
    thought = leading_thought(message.text, block)
    if thought is None or thought.answer is None:
        return message
    return replace(message, text=thought.answer, reasoning=message.reasoning or thought.reasoning)


def check_continuable(last: Message) -> None:
    if last.role != "assistant" or last.calls:
        raise RequestError(
            "only an assistant message without tool calls can be continued, and the last message is not one",
            param="messages",
        )


def continue_answer(conversation: Conversation, render: Render) -> tuple[str, str]:
    """The prompt before the last message's text, and that text as the template writes it."""
    *earlier, last = conversation.messages
    end = secret_number()
    extended = replace(last, text=f"{last.text}{end} ")
    prompt, found, after = render(replace(conversation, messages=[*earlier, extended])).partition(end)
    if not found:
        raise RequestError(
            "the model's chat template drops the last message, so it cannot be continued", param="messages"
        )
    if last.text.strip() and not after.startswith(" "):  # the template trims, and would have but for our number
        prompt = prompt.rstrip()
    forms = (last.text, last.text.rstrip(), last.text.lstrip(), last.text.strip())
    prefill = next((form for form in forms if prompt.endswith(form)), "")
    return prompt.removesuffix(prefill), prefill


def with_reasoning_closed(head: str, format: Format) -> str:
    """Where a turn starts as reasoning, an answer can only be continued after the closer."""
    if format.reasoning and head.rstrip().endswith(_markers(format.reasoning.open)):
        return head + written(format.reasoning.close)
    return head


def continue_thought(reply_prompt: str, thought: Thought, format: Format) -> tuple[str, str]:
    """The same pair, written as the model would have: templates close a think block, or drop it."""
    block = format.reasoning or Delimiters()
    if not reply_prompt.rstrip().endswith(_markers(block.open)):
        reply_prompt += written(block.open)
    if thought.answer is None:
        return reply_prompt, thought.reasoning
    head = reply_prompt + thought.reasoning + written(block.close)
    if format.text:
        head += written(format.text.open)
    return head, thought.answer


@lru_cache(maxsize=256)
def _markers(marker: Spellings) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, spellings(marker))))
