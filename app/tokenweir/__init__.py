"""An OpenAI-compatible streaming gateway: token ids in, exact chat deltas out."""

from tokenweir.decoding.decoder import Decoder, Stop
from tokenweir.decoding.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from tokenweir.episodes import Sample, read_episodes
from tokenweir.errors import TokenweirError
from tokenweir.library import Model, Prompt, create_app, load_model

__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Decoder",
    "Event",
    "Model",
    "Prompt",
    "Reasoning",
    "Sample",
    "Stop",
    "Text",
    "TokenweirError",
    "create_app",
    "load_model",
    "read_episodes",
]
