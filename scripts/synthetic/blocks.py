"""Random quantised blocks, whose weights have a mean near 0 and a deviation near 0.012."""

import functools
import math
from typing import NamedTuple

import numpy as np

POOL_BLOCKS = 1_000_003


class Kind(NamedTuple):
    ggml_id: int
    block_weights: int
    block_bytes: int
    # The f16 scale, then the scale of the minimums if there are any, and where a block has them. The rest is random.
    scales: tuple[float, ...] = ()
    scales_at: int = 0


KINDS = {
    "F32": Kind(0, 1, 4),
    "Q8_0": Kind(8, 32, 34, (1.6e-4,)),
    "Q4_0": Kind(2, 32, 18, (2.6e-3,)),
    "IQ4_NL": Kind(20, 32, 18, (1.8e-4,)),
    "Q6_K": Kind(14, 256, 210, (9e-6,), 208),
    "Q5_K": Kind(13, 256, 176, (3.5e-5, 3.5e-5 * 15.5)),
    "Q4_K": Kind(12, 256, 144, (7e-5, 7e-5 * 7.5)),
    "Q3_K": Kind(11, 256, 110, (2.8e-4,), 108),
    "Q2_K": Kind(10, 256, 84, (1.2e-3, 1.2e-3 * 1.5), 80),
    "IQ4_XS": Kind(23, 256, 136, (9.6e-6,)),
    "IQ3_S": Kind(21, 256, 110, (8.6e-5,)),
    "IQ3_XXS": Kind(18, 256, 98, (8.4e-5,)),
    "IQ2_S": Kind(22, 256, 82, (2.1e-4,)),
    "IQ2_XS": Kind(17, 256, 74, (2.1e-4,)),
    "IQ2_XXS": Kind(16, 256, 66, (2.3e-4,)),
    "IQ1_S": Kind(19, 256, 50, (1.7e-3,)),
    "IQ1_M": Kind(29, 256, 56, (1.7e-3,)),
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str = "F32"
    # The mean and deviation of an F32 tensor.
    normal: tuple[float, float] = (0, 0.3)
    # The nth longest of its rows is n to this power times shorter than the longest.
    row_decay: float = 0
    # If set, it replaces the scale of each Q8_0 block.
    block_scale: float = 0

    @property
    def blocks(self) -> int:
        return math.prod(self.shape) // KINDS[self.kind].block_weights

    @property
    def size(self) -> int:
        return self.blocks * KINDS[self.kind].block_bytes


@functools.cache
def pool(name: str) -> np.ndarray:
    kind = KINDS[name]
    random = np.random.default_rng(kind.ggml_id)
    blocks = random.integers(0, 256, (POOL_BLOCKS, kind.block_bytes), dtype=np.uint8)
    scales = np.array(kind.scales, np.float16)
    if name == "IQ1_M":  # the scale is spread over the top nibbles of the last four words
        nibbles = scales.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles.astype(np.uint8) << 4
    else:
        blocks[:, kind.scales_at : kind.scales_at + scales.nbytes] = scales.view(np.uint8)
    if name in ("Q4_K", "Q5_K"):  # each group's minimum equals its scale, which centres it
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    elif name == "Q2_K":
        blocks[:, :16] = (blocks[:, :16] & 15) * 17
    elif name in ("Q4_0", "IQ4_NL"):  # their levels are lopsided, so every other scale is negative
        blocks[::2, 1] |= 128
    return blocks


def random_data(tensor: Tensor, random: np.random.Generator) -> list[memoryview]:
    if tensor.kind == "F32":
        rows = random.normal(*tensor.normal, tensor.blocks).reshape(-1, tensor.shape[0])
        if tensor.row_decay:
            rows *= random.permutation(np.arange(1, len(rows) + 1) ** -tensor.row_decay)[:, None]
        return [rows.astype(np.float32).data]
    if tensor.block_scale:
        blocks = random.integers(0, 256, (tensor.blocks, KINDS["Q8_0"].block_bytes), dtype=np.uint8)
        blocks[blocks == 128] = 0
        blocks[:, :2] = np.array([tensor.block_scale], np.float16).view(np.uint8)
        return [blocks.data]
    left, at, parts = tensor.blocks, int(random.integers(POOL_BLOCKS)), []
    while left:
        part = pool(tensor.kind)[at : at + left]
        parts.append(part.data)
        left, at = left - len(part), 0
    return parts
