#!/usr/bin/env python3
"""Write the first inputs of the targets `gguf` and `checkpoint` into fuzz/corpus. Needs the gguf package.

usage: seeds.py [GGUF ...]

They are two tiny checkpoints, and the headers of the fixtures and of any other files given, cut down to a few tokens.
"""

import json
import math
import struct
import sys
from pathlib import Path

import gguf

FUZZ = Path(__file__).resolve().parent
TOKENS = 24
WIDTH = 4
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": WIDTH,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}


def write_header(model: Path, out: Path, with_tokenizer: bool) -> None:
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        value = field.contents()
        is_tokenizers = key.startswith("tokenizer.") and "mask" not in key
        if key.startswith(("GGUF.", "general.")) or "template" in key or is_tokenizers and not with_tokenizer:
            continue
        if is_tokenizers and isinstance(value, list):
            value = value[: TOKENS // 2] + value[-TOKENS // 2 :]
        elif is_tokenizers and key.endswith("_id"):
            value %= TOKENS
        writer.add_key_value(key, value, field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor_info(tensor.name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def checkpoint(documents: list[object], shapes: dict[str, list[int]]) -> bytes:
    header, size = {}, 0
    for name, shape in shapes.items():
        dtype, width = ("I64", 8) if name == "d2t" else ("BF16", 2)
        start, size = size, size + width * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    *lines, table = (json.dumps(document, separators=(",", ":")).encode() for document in [*documents, header])
    return b"\n".join([*lines, struct.pack("<Q", len(table)) + table + bytes(size)])


def layer(prefix: str) -> dict[str, list[int]]:
    matrices = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    shapes = {f"{prefix}layers.0.{name}_proj.weight": [WIDTH, WIDTH] for name in matrices}
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    return shapes | {f"{prefix}{name}.weight": [WIDTH] for name in norms}


def language_model() -> bytes:
    config = {"model_type": "llama", "vocab_size": 4, "tie_word_embeddings": True, **SIZES}
    stages = [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]
    tokenizer = {
        "added_tokens": [{"id": 3, "content": "<|e|>", "special": True}],
        "pre_tokenizer": {"pretokenizers": stages},
        "model": {"vocab": {"d": 0, "e": 1, "de": 2}, "merges": ["d e"]},
    }
    shapes = layer("model.") | {"model.embed_tokens.weight": [4, WIDTH]}
    return checkpoint([config, tokenizer, {"eos_token": "<|e|>"}], shapes)


def draft() -> bytes:
    config = {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": {"mask_token_id": 3, "target_layer_ids": [1, 3], "block_size": 8, "causal": False},
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 2},
        "sliding_window": 8,
        "layer_types": ["sliding_attention"],
        **SIZES,
    }
    others = {"fc.weight": [1, 32], "d2t": [2], "layers.0.mlp_conv.base_kernel": [2, 2, WIDTH]}
    return checkpoint([config, None, None], layer("") | others)


def main() -> None:
    headers, checkpoints = FUZZ / "corpus" / "gguf", FUZZ / "corpus" / "checkpoint"
    for folder in (headers, checkpoints):
        folder.mkdir(parents=True, exist_ok=True)
    for model in [*(FUZZ.parent / "tests" / "fixtures").glob("*.gguf"), *map(Path, sys.argv[1:])]:
        write_header(model, headers / model.stem, with_tokenizer=False)
        write_header(model, headers / f"{model.stem}-with-tokenizer", with_tokenizer=True)
    (checkpoints / "language-model").write_bytes(language_model())
    (checkpoints / "draft").write_bytes(draft())


if __name__ == "__main__":
    main()
