"""Text to ids, with a Hugging Face tokenizer."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from tokenweir.model.vocabulary import Piece


class TokenizerEncoder:
    blocks = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.compiled = tokenizer.compile()

    def encode(self, text: str) -> list[int]:
        return self.compiled.encode(text, add_special_tokens=False).ids

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[int]:
        raise NotImplementedError
