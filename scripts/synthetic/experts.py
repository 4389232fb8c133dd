"""The keys and tensors of Qwen3.6-35B-A3B-UD-Q4_K_M and Qwen3.5-122B-A10B-Q4_K_M, and of a DFlash draft for either."""

from typing import NamedTuple

from . import shapes
from .blocks import Tensor
from .shapes import VOCAB, Model, in_block, matrix, norm

EXPERTS = 256


class Size(NamedTuple):
    layers: int
    hidden: int
    expert_width: int
    heads: int
    value_heads: int
    # The layers whose down experts are Q6_K, and not Q5_K.
    wide_layers: tuple[int, ...]
    draft_width: int


SIZES = {
    "35b-a3b": Size(40, 2048, 512, 16, 32, (34, 38, 39), 6144),
    "122b-a10b": Size(48, 3072, 1024, 32, 64, (), 9216),
}


def routed_block(size: Size, down_kind: str) -> list[Tensor]:
    hidden, width = size.hidden, size.expert_width
    return [
        norm("attn_norm", hidden),
        norm("post_attention_norm", hidden),
        # Rows of unequal length make the routing about as uneven as the real model's.
        Tensor("ffn_gate_inp.weight", (hidden, EXPERTS), normal=(0, 0.05), row_decay=0.5),
        Tensor("ffn_gate_inp_shexp.weight", (hidden,), normal=(0, 0.012)),
        Tensor("ffn_gate_exps.weight", (hidden, width, EXPERTS), "Q4_K"),
        Tensor("ffn_up_exps.weight", (hidden, width, EXPERTS), "Q4_K"),
        Tensor("ffn_down_exps.weight", (width, hidden, EXPERTS), down_kind),
        matrix("ffn_gate_shexp", hidden, width, "Q8_0"),
        matrix("ffn_up_shexp", hidden, width, "Q8_0"),
        matrix("ffn_down_shexp", width, hidden, "Q8_0"),
    ]


def gated_attention(size: Size) -> list[Tensor]:
    return [
        matrix("attn_q", size.hidden, 512 * size.heads, "Q8_0"),
        matrix("attn_k", size.hidden, 512, "Q8_0"),
        matrix("attn_v", size.hidden, 512, "Q8_0"),
        matrix("attn_output", 256 * size.heads, size.hidden, "Q8_0"),
        norm("attn_q_norm", 256),
        norm("attn_k_norm", 256),
    ]


def delta_net(size: Size) -> list[Tensor]:
    heads, inner = size.value_heads, 128 * size.value_heads
    return [
        matrix("attn_qkv", size.hidden, 4096 + inner, "Q8_0"),
        matrix("attn_gate", size.hidden, inner, "Q8_0"),
        matrix("ssm_conv1d", 4, 4096 + inner, "F32"),
        Tensor("ssm_dt.bias", (heads,)),
        Tensor("ssm_a", (heads,), normal=(-0.1, 0.02)),
        Tensor("ssm_alpha.weight", (size.hidden, heads), normal=(0, 0.012)),
        Tensor("ssm_beta.weight", (size.hidden, heads), normal=(0, 0.012)),
        norm("ssm_norm", 128),
        matrix("ssm_out", inner, size.hidden, "Q8_0"),
    ]


def target(size: Size) -> Model:
    keys = shapes.target_keys(size.layers) | shapes.head_keys(size.heads, 2, 256)
    del keys["feed_forward_length"]
    keys |= {
        "embedding_length": size.hidden,
        "ssm.time_step_rank": size.value_heads,
        "ssm.inner_size": 128 * size.value_heads,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "expert_feed_forward_length": size.expert_width,
        "expert_shared_feed_forward_length": size.expert_width,
    }
    tensors = [
        # It is large enough to outweigh the layers, so that the routing follows the token.
        Tensor("token_embd.weight", (size.hidden, VOCAB), "Q8_0", block_scale=0.2),
        norm("output_norm", size.hidden),
        matrix("output", size.hidden, VOCAB, "Q6_K"),
    ]
    for index in range(size.layers):
        mixer = gated_attention(size) if index % 4 == 3 else delta_net(size)
        tensors += in_block(index, routed_block(size, "Q6_K" if index in size.wide_layers else "Q5_K") + mixer)
    return Model("qwen35moe", keys, tensors)


def dflash(size: Size) -> Model:
    taps = sorted({round(1 + index * (size.layers - 4) / 7) + 1 for index in range(8)})
    keys = {"block_size": 16, "target_layers": taps, "embedding_length": size.hidden}
    model = shapes.block_draft(keys | {"feed_forward_length": size.draft_width}, "Q8_0", ["Q8_0"] * 6, gain=1)
    lengths = {shapes.HIDDEN: size.hidden, shapes.FFN: size.draft_width, 5 * shapes.HIDDEN: len(taps) * size.hidden}
    tensors = [tensor._replace(shape=tuple(lengths.get(old, old) for old in tensor.shape)) for tensor in model.tensors]
    return model._replace(tensors=tensors)
