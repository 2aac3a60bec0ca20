"""Checkpoints that the real test model does not cover, on a tiny network with made-up weights."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tokenweir.errors import SetupError
from tokenweir.upstream.embedded.checkpoint import load_network

SCALING = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
SCALING |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIG = {
    "model_type": "llama",
    "vocab_size": 4,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 500.0,
    "rope_scaling": SCALING,
}
LAYER = {
    **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (16,)),
    **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (8, 16)),
    **dict.fromkeys(
        ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], (16, 16)
    ),
}
SHARDS = {
    "first.safetensors": {f"model.layers.0.{name}": shape for name, shape in LAYER.items()},
    "second.safetensors": {"model.embed_tokens": (4, 16), "model.norm": (16,), "lm_head": (4, 16)},
}
IDS = [n * n % 7 % 4 for n in range(40)]
LOGITS_FROM_TRANSFORMERS = [0.75101, 0.03924, 1.03356, -0.74932]


def write_checkpoint(folder, **changes):
    dice, weight_map = np.random.RandomState(0), {}
    for shard, shapes in SHARDS.items():
        weights = {f"{name}.weight": dice.uniform(-1, 1, shape).astype(np.float16) for name, shape in shapes.items()}
        save_file(weights, folder / shard)
        weight_map |= dict.fromkeys(weights, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return str(folder)


@pytest.mark.parametrize("step", [1, 7, 40])
@pytest.mark.parametrize(
    "changes", [{}, {"rope_scaling": None, "rope_theta": 1.0, "rope_parameters": SCALING | {"rope_theta": 500.0}}]
)
def test_shards_an_untied_head_and_scaled_rope(tmp_path, changes, step):
    network = load_network(write_checkpoint(tmp_path, **changes), None)
    cache = network.empty_cache()
    logits = [network.read(IDS[start : start + step], cache) for start in range(0, len(IDS), step)]
    assert logits[-1] == pytest.approx(LOGITS_FROM_TRANSFORMERS, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma3"}, "is a gemma3 model"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"attention_bias": True}, "has attention_bias = True"),
        ({"rope_scaling": {"type": "yarn"}}, "has yarn rope scaling"),
        ({"num_hidden_layers": 2}, "lack 'model.layers.1"),
    ],
)
def test_what_it_cannot_run_is_named(tmp_path, changes, message):
    with pytest.raises(SetupError, match=f"{message}.* llama.cpp"):
        load_network(write_checkpoint(tmp_path, **changes), None)


def test_damaged_and_missing_weights(tmp_path):
    source = write_checkpoint(tmp_path)
    (tmp_path / "second.safetensors").write_bytes(b"cut short")
    with pytest.raises(SetupError, match=r"second\.safetensors is damaged"):
        load_network(source, None)
    (tmp_path / "second.safetensors").unlink()
    with pytest.raises(SetupError, match=r"second\.safetensors is missing"):
        load_network(source, None)
