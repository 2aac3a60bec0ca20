"""Images, as the gateway holds them: opaque, since the model server decodes and tiles them."""

from msgspec import Struct


class Image(Struct, frozen=True):
    """An image from a request."""

    media_type: str
    base64: str
    place: str  # where the request has it, for error messages

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


class ImageSlot(Struct, frozen=True):
    """The ids of a prompt that stand for an image: the template's placeholder, which the server expands."""

    start: int
    stop: int
    image: Image
