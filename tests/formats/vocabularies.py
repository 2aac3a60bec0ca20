"""A vocabulary that takes no time to build, since these tests need hundreds."""

import re

from tokenweir.model.files import ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.model.vocabulary import ControlToken, Vocabulary

END = "<|done|>"
# As in real vocabularies, some tokens reach across the edge of a marker or a value.
MERGED = [b">\n", b"\n\n", b"><", b"</", b">{", b'"}', b"}}", b'":', b' "', b'",', b'">', b".<", b"}]", b"in", b"er"]
ORDINARY = [bytes([byte]) for byte in range(256)] + MERGED
_IDS = {raw: token for token, raw in enumerate(ORDINARY)}
_TOKEN = re.compile(b"|".join(map(re.escape, MERGED)) + b"|.", re.DOTALL)


def plain(text):
    """Ordinary tokens, whatever the text spells."""
    return [_IDS[raw] for raw in _TOKEN.findall(text.encode())]


class _Encoder:
    is_remote = False
    vocabulary = None

    def encode(self, text):
        return self.encode_pieces(self.vocabulary.split(text))

    def encode_prompt(self, text, cache_scope=b""):
        return self.encode(text)

    def encode_pieces(self, pieces):
        return [token for piece in pieces for token in (plain(piece) if isinstance(piece, str) else [piece.id])]


def small_vocabulary(*markers):
    """A marker with a bar in it is special, and a plain tag is not."""
    texts = enumerate(dict.fromkeys((END, *markers)), len(ORDINARY))
    controls = {token: ControlToken(token, text, "|" in text) for token, text in texts}
    token_bytes = dict(enumerate(ORDINARY)) | {token: control.text.encode() for token, control in controls.items()}
    vocabulary = Vocabulary(_Encoder(), token_bytes, controls)
    vocabulary.tokenizer.vocabulary = vocabulary
    return vocabulary


def small_files(template, *markers):
    vocabulary = small_vocabulary(*markers)
    return ModelFiles(vocabulary, ChatTemplate(template, {}), frozenset(vocabulary.ids_named(END)))
