"""Which of a conversation's images the model gets, and where they stand in its prompt."""

import math
from collections.abc import Sequence
from itertools import groupby, takewhile

from msgspec.structs import replace

from tokenweir.errors import RequestError
from tokenweir.model.images import Image, Vision
from tokenweir.prompt.conversation import Conversation, Message, join_texts, left_out

FOLLOWING_RESULTS = "The images that the tools returned:"
TEXT_ONLY_NOTE = "[image left out: this model can read only text]"


def usable_images(conversation: Conversation, vision: Vision) -> list[Image]:
    """Those that go into the prompt. In the newest user message any other is refused, and elsewhere it is left out."""
    images = conversation.images
    if not images:
        return []
    newest = [image for image in images if image.is_newest]
    for image in newest:
        if vision.refusal:
            raise RequestError(f"image input is not served: {vision.refusal}", param=image.place.rpartition("[")[0])
        if image.problem:
            raise RequestError(f"the image at `{image.place}` {image.problem}", param=image.place)
    if len(newest) > vision.limit:
        message = f"the message has {len(newest)} images, and the limit is {vision.limit}"
        raise RequestError(message, param=newest[vision.limit].place)
    others = [image for image in images if not (image.is_newest or image.problem or vision.refusal)]
    excess = len(others) + len(newest) - vision.limit
    too_old = {id(image) for image in _oldest(others, excess, conversation.messages, vision.limit)}
    return [image for image in images if not (image.problem or vision.refusal or id(image) in too_old)]


def _oldest(images: list[Image], excess: int, messages: Sequence[Message], limit: int) -> list[Image]:
    """The images that have to go. They go half the limit at a time, since the server reads again all that follows them.

    One that the model has not seen yet goes only if there is no room for it.
    """
    if excess <= 0:
        return []
    batch = max(limit // 2, 1)
    since_last_turn = takewhile(lambda message: message.role != "assistant", reversed(messages))
    unseen = {id(part) for message in since_last_turn for part in message.parts}
    in_batches = images[: math.ceil(excess / batch) * batch]
    return images[:excess] + [image for image in in_batches[excess:] if id(image) not in unseen]


def without_images(conversation: Conversation, refused: Sequence[Image]) -> Conversation:
    unusable = {id(image): replace(image, problem="was refused by the model server") for image in refused}
    messages = []
    for message in conversation.messages:
        if message.parts:
            message = replace(message, parts=[unusable.get(id(part), part) for part in message.parts])
        messages.append(message)
    return replace(conversation, messages=messages)


def with_marks(messages: Sequence[Message], usable: Sequence[Image], mark: str, in_results: bool) -> list[Message]:
    """The messages with `mark` in their text for each usable image. Unless `in_results`, those follow as a user's."""
    kept = {id(image) for image in usable}
    marked: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        moved = 0
        for message in run:
            if count := sum(id(part) in kept for part in message.parts):
                stand_in = mark
                if are_results and not in_results:
                    stand_in = "[image]"
                    moved += count
                message = replace(message, text=_text_of(message.parts, kept, stand_in, left_out("image")))
            marked.append(message)
        if moved:
            marked.append(Message("user", FOLLOWING_RESULTS + mark * moved))
    return marked


def as_text_only(messages: Sequence[Message]) -> list[Message]:
    """The messages for a model that takes no images. It is told why they are missing, so that it can say so."""
    told = list(messages)
    for position, message in enumerate(messages):
        if message.parts:
            told[position] = replace(message, text=_text_of(message.parts, set(), "", TEXT_ONLY_NOTE))
    return told


def _text_of(parts: Sequence[str | Image], kept: set[int], stand_in: str, note: str) -> str:
    passages: list[list[str]] = [[]]
    for part in parts:
        if id(part) in kept:
            passages.append([])
        elif isinstance(part, str):
            passages[-1].append(part)
        else:
            passages[-1].append(note)
    return stand_in.join(map(join_texts, passages))
