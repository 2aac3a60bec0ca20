"""Read a Llama checkpoint, and refuse any other before its weights are downloaded."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (importing it teaches numpy bfloat16)
import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from tokenweir.errors import SetupError
from tokenweir.model.source import Folder, open_folder, reading
from tokenweir.upstream.embedded.llama import Floats, Llama, LlamaConfig

INDEX = "model.safetensors.index.json"
USE_A_SERVER = "serve it with llama.cpp's llama-server, and pass --upstream URL"
# The one value of each setting that the forward pass is written for.
SUPPORTED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def load_network(source: str, revision: str | None) -> Llama:
    folder = open_folder(source, revision, ["config.json", INDEX])
    config = _read_config(folder)
    weights: dict[str, Floats] = {}
    for shard in sorted(set(folder.read_json(INDEX, _Index).weight_map.values())) or ["model.safetensors"]:
        weights |= _read_shard(folder.fetch(shard))
    try:
        return Llama(config, weights)
    except KeyError as error:
        raise SetupError(f"the weights of {folder} lack {error}: download them again, or {USE_A_SERVER}") from error


def _read_config(folder: Folder) -> LlamaConfig:
    def refuse(reason: str) -> SetupError:
        return SetupError(f"the embedded engine runs only plain Llama models, and {folder} {reason}: {USE_A_SERVER}")

    settings = folder.read_json("config.json", dict[str, Any])
    if settings.get("model_type") != "llama":
        raise refuse(f"is a {settings['model_type']} model" if "model_type" in settings else "names no architecture")
    if settings.get("quantization_config"):
        raise refuse("is quantized")
    for name, supported in SUPPORTED.items():
        if settings.get(name, supported) != supported:
            raise refuse(f"has {name} = {settings[name]}")
    config = folder.read_json("config.json", LlamaConfig)
    if config.rope.kind not in ("default", "llama3"):
        raise refuse(f"has {config.rope.kind} rope scaling")
    return config


def _read_shard(path: Path) -> dict[str, Floats]:
    if not path.is_file():
        raise SetupError(f"{path} is missing: give --model a folder with safetensors weights, or pass --upstream URL")
    with reading(path, SafetensorError), safe_open(path, framework="numpy") as shard:
        return {name: shard.get_tensor(name).astype(np.float32) for name in shard.offset_keys()}
