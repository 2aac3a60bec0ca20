"""Images, as the gateway holds them: opaque, since the model server decodes and tiles them."""

import binascii
import re

from msgspec import Struct

_DATA_URL = re.compile(r"data:[^,]{0,128};base64,", re.IGNORECASE)
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "image/bmp": re.compile(rb"BM"),
}
_PLACE_OF_A_FILE = re.compile(r"[a-z][\w+.-]{0,16}://|[\w./~\\: -]{1,512}\.\w{3,4}$", re.IGNORECASE)
_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n")
INLINE_IT = "tokenweir fetches nothing, so inline it as a `data:image/png;base64,...` URL"


class Image(Struct, frozen=True):
    """An image from a request. One that cannot be used says why in `problem`."""

    place: str  # where the request has it, for error messages
    is_newest: bool  # it is in the newest user message, so that its sender can still be told of a problem
    media_type: str = ""
    base64: str = ""
    problem: str | None = None

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


class ImageSlot(Struct, frozen=True):
    """The ids of a prompt that stand for an image: the template's placeholder, which the server expands."""

    start: int
    stop: int
    image: Image


class Vision(Struct, frozen=True):
    """What a model's servers can do with images. If they take none, `refusal` says why."""

    refusal: str | None = "this model takes only text"
    limit: int = 0
    needs_placeholder: bool = True  # the model's own, among the prompt's ids


def read_image(given: str, place: str, is_newest: bool) -> Image:
    """`given` is a `data:` URL or bare base64. Its type is told by its first bytes, whatever it is said to be."""
    prefix = _DATA_URL.match(given)
    if not prefix and (not given or _PLACE_OF_A_FILE.match(given)):
        return Image(place, is_newest, problem=f"is not in the request: {INLINE_IT}")
    text = given
    if prefix:
        text = given[prefix.end() :]
    data = _decoded(text)
    if data is None:
        text = text.translate(_TO_STANDARD).rstrip("=")
        text += "=" * (-len(text) % 4)
        data = _decoded(text)
    if data is None:
        return Image(place, is_newest, problem="is not valid base64")
    media_type = next((kind for kind, signature in _SIGNATURES.items() if signature.match(data)), None)
    if media_type is None:
        return Image(place, is_newest, problem="is not a PNG, JPEG, GIF, WebP or BMP image")
    if media_type == "image/png" and data.rfind(b"IEND") < 0:
        return Image(place, is_newest, problem="is cut off")
    return Image(place, is_newest, media_type, text)


def _decoded(text: str) -> bytes | None:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        return None
