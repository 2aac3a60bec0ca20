"""Everything that the gateway has to know of a model, short of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

import msgspec

from tokenweir.model.template import ChatTemplate
from tokenweir.model.vocabulary import Vocabulary

SERVER_ORIGIN = "the model server"


@dataclass(frozen=True)
class ModelFiles:
    """A model's vocabulary, template and defaults."""

    vocabulary: Vocabulary
    template: ChatTemplate
    end_ids: frozenset[int]
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # by the names in `Sampling`
    context_length: int | None = None
    max_new_tokens: int | None = None  # for a request that sets no limit
    vocabulary_origin: str = ""  # for the start-up log
    template_origin: str = ""

    def digest(self, settings: str) -> str:
        """A hash of what is in the files, wherever they came from, and of some settings."""
        vocabulary = self.vocabulary
        tokens = sorted(vocabulary.token_bytes.items())
        template = self.template.source, sorted(self.template.named_tokens.items())
        content = tokens, sorted(vocabulary.controls), template, sorted(self.end_ids), dict(self.sampling_defaults)
        return sha256(msgspec.msgpack.encode((content, settings))).hexdigest()
