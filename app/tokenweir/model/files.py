"""Everything that the gateway has to know of a model, short of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenweir.model.template import ChatTemplate
from tokenweir.model.vocabulary import Vocabulary


@dataclass(frozen=True)
class ModelFiles:
    vocabulary: Vocabulary
    template: ChatTemplate
    end_ids: frozenset[int]
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # by the names in `Sampling`
    context_length: int | None = None
    vocabulary_origin: str = ""  # for the start-up log
    template_origin: str = ""
