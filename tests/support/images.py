"""Pictures of one colour, and each API's way to send one."""

import struct
import zlib
from base64 import b64encode


def png(colour=(255, 0, 0), side=64, padding=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + bytes(colour) * side) * side))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"paDd", padding) + pixels + chunk(b"IEND", b"")


PNG = png()


def data_url(picture=PNG):
    return f"data:image/png;base64,{b64encode(picture).decode()}"


def image_part(url=None):
    return {"type": "image_url", "image_url": {"url": url or data_url()}}


def about_image(route, question, picture=PNG):
    """The fields of a request that asks about a picture."""
    url = data_url(picture)
    if route == "/v1/responses":
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": question}]
        return {"input": [{"role": "user", "content": parts}]}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    image = {"type": "image", "source": source} if route == "/v1/messages" else image_part(url)
    return {"messages": [{"role": "user", "content": [image, {"type": "text", "text": question}]}]}
