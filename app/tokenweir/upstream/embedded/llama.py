"""The Llama network in numpy, in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"  # the older name of `rope_type`
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class LlamaConfig(msgspec.Struct):
    """The fields of `config.json`, with the defaults of transformers."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_parameters: Rope | None = None
    rope_scaling: Rope | None = None  # the older name of `rope_parameters`

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope()


@dataclass
class KVCache:
    """The ids that the network has read, and their keys and values."""

    ids: list[int]
    slots: Floats  # layer, key or value, head, position, channel; with room for more positions

    def prefix(self, length: int) -> "KVCache":
        return KVCache(self.ids[:length], self.slots[..., :length, :].copy())

    def make_room(self, length: int) -> None:
        *outer, capacity, channels = self.slots.shape
        if length > capacity:
            grown = np.empty((*outer, length + length // 4, channels), np.float32)
            grown[..., :capacity, :] = self.slots
            self.slots = grown


@dataclass(frozen=True)
class _Layer:
    attention_norm: Floats
    query_key_value: Floats
    attention_out: Floats
    mlp_norm: Floats
    gate_up: Floats
    down: Floats

    @classmethod
    def take(cls, weights: dict[str, Floats], index: int) -> Self:
        """Matrices with the same input are stacked. Their parts leave `weights`, so that none is in memory twice."""

        def stack(*names: str) -> Floats:
            return np.concatenate([weights.pop(f"model.layers.{index}.{name}.weight") for name in names])

        return cls(
            attention_norm=stack("input_layernorm"),
            query_key_value=stack("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            attention_out=stack("self_attn.o_proj"),
            mlp_norm=stack("post_attention_layernorm"),
            gate_up=stack("mlp.gate_proj", "mlp.up_proj"),
            down=stack("mlp.down_proj"),
        )


class Llama:
    def __init__(self, config: LlamaConfig, weights: dict[str, Floats]) -> None:
        self._embedding = weights["model.embed_tokens.weight"]
        self._layers = [_Layer.take(weights, index) for index in range(config.num_hidden_layers)]
        self._final_norm = weights["model.norm.weight"]
        self._head = self._embedding if config.tie_word_embeddings else weights["lm_head.weight"]
        self._epsilon = config.rms_norm_eps
        self._heads = config.num_attention_heads
        self._kv_heads = config.num_key_value_heads or self._heads
        self._channels = config.head_dim or config.hidden_size // self._heads
        self._frequencies = _rope_frequencies(config, self._channels)
        self.vocabulary_size = len(self._head)
        self.context_length = config.max_position_embeddings

    def empty_cache(self) -> KVCache:
        return KVCache([], np.empty((len(self._layers), 2, self._kv_heads, 0, self._channels), np.float32))

    def read(self, ids: Sequence[int], cache: KVCache) -> Floats:
        """Add `ids` to the cache, and return the logits of the token after them."""
        start, end = len(cache.ids), len(cache.ids) + len(ids)
        cache.make_room(end)
        angles = np.outer(np.arange(start, end), self._frequencies)
        turns = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        state = self._embedding[list(ids)]
        for layer, slots in zip(self._layers, cache.slots, strict=True):
            state += self._attend(layer, self._normalize(state, layer.attention_norm), slots[..., :end, :], turns)
            state += _feed_forward(layer, self._normalize(state, layer.mlp_norm))
        cache.ids += ids
        return self._head @ self._normalize(state[-1], self._final_norm)

    def _normalize(self, state: Floats, weight: Floats) -> Floats:
        size: Floats = np.sqrt(np.square(state).mean(axis=-1, keepdims=True) + self._epsilon)
        return state / size * weight

    def _attend(self, layer: _Layer, state: Floats, slots: Floats, turns: tuple[Floats, Floats]) -> Floats:
        """`slots` ends with the places of the new tokens, which are filled here."""
        count, (keys, values) = len(state), slots
        heads = (state @ layer.query_key_value.T).reshape(count, -1, self._channels).swapaxes(0, 1)
        queries, new_keys, new_values = np.split(heads, [self._heads, self._heads + self._kv_heads])
        keys[:, -count:], values[:, -count:] = _rotate(new_keys, *turns), new_values
        # Several query heads share each key head.
        queries = _rotate(queries, *turns).reshape(self._kv_heads, -1, count, self._channels) * self._channels**-0.5
        scores = queries @ keys[:, None].swapaxes(-1, -2)
        np.copyto(scores[..., -count:], -np.inf, where=~np.tri(count, dtype=bool))  # no token sees a later one
        scores -= scores.max(axis=-1, keepdims=True)
        shares = np.exp(scores, out=scores)
        mixed: Floats = shares @ values[:, None] / shares.sum(axis=-1, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(count, -1) @ layer.attention_out.T


def _feed_forward(layer: _Layer, state: Floats) -> Floats:
    gate, up = np.split(state @ layer.gate_up.T, 2, axis=-1)
    gated: Floats = up * gate / 2 * (1 + np.tanh(gate / 2))  # SiLU, in a form that cannot overflow
    return gated @ layer.down.T


def _rotate(heads: Floats, cos: Floats, sin: Floats) -> Floats:
    half = heads.shape[-1] // 2
    first, second = heads[..., :half], heads[..., half:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _rope_frequencies(config: LlamaConfig, channels: int) -> NDArray[np.float64]:
    rope = config.rope
    frequencies = (rope.rope_theta or config.rope_theta) ** -(np.arange(0, channels, 2) / channels)
    if rope.kind == "llama3":  # slows the waves that turn only a few times in the original context
        turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        frequencies *= np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return frequencies
