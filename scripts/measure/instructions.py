"""Count the instructions in the Q4_K matmul's inner loop for four cards, and work out what binds each, as Markdown.

usage: python3 -m scripts.measure.instructions LIBNVRTC NVDISASM

Both must be of CUDA 12.8 or 12.9, which know sm_70 and sm_120.
The times are arithmetic for a 27B model in Q4_K_M, from nominal rates. No card is needed, and none is measured.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from scripts.harness.runs import ROOT

KERNELS = ROOT / "kernels"
WEIGHTS, BYTES = 25.6e9, 16.0e9
# One warp's turn through the loop.
RECORD_WEIGHTS = 32 * 128
SCHEDULERS = 4


class Card(NamedTuple):
    name: str
    target: str
    # MMA_KIND, COPY_KIND, EARLY_LAUNCH and HALF_SUMS, as in src/backend/cuda/variant.rs.
    variant: tuple[int, int, int, int]
    multiprocessors: int
    gigahertz: float
    gigabytes_a_second: float
    teraflops: float


CARDS = [
    Card("V100", "sm_70", (1, 0, 0, 0), 80, 1.53, 900, 125),
    Card("RTX 3090", "sm_86", (3, 1, 0, 1), 82, 1.70, 936, 142),
    Card("RTX 4090", "sm_89", (3, 1, 0, 1), 128, 2.52, 1008, 330),
    Card("RTX 5090", "sm_120a", (3, 2, 1, 1), 170, 2.41, 1792, 419),
]


def compile_matmul(nvrtc: ctypes.CDLL, card: Card, rows: int) -> bytes:
    constants = zip(("MMA_KIND", "COPY_KIND", "EARLY_LAUNCH", "HALF_SUMS"), card.variant, strict=True)
    lines = [f"#define {name} {value}" for name, value in [*constants, ("SLAB_ROWS", 64), ("ROWS", rows)]]
    lines += ["#define EACH_TYPE(X) X(12, Q4_K, 0, 0)", "#define MIRRORED(Name)"]
    included = set()

    def include(path: str) -> None:
        included.add(path)
        for line in (KERNELS / path).read_text(encoding="utf-8").splitlines():
            if not line.startswith("#include "):
                lines.append(line)
            elif line.split('"')[1] not in included:
                include(line.split('"')[1])

    include("matmul.cu")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), "\n".join(lines).encode(), b"matmul.cu", 0, None, None)
    options = [b"--std=c++17", b"--fmad=false", f"--gpu-architecture={card.target}".encode()]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(f"the matmul does not compile for {card.target}")
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin.raw


def inner_loop(listing: str) -> list[str]:
    """The instructions of the shortest loop that holds every tensor instruction."""
    instructions: list[str] = []
    labels, loops = {}, []
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(.*?);", listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (branch := re.search(r"BRA.*`\((\S+)\)", instruction)) and branch[1] in labels:
            loops.append(instructions[labels[branch[1]] :])
    whole = tensor_count(instructions)
    return min((loop for loop in loops if tensor_count(loop) == whole), key=len)


def tensor_count(instructions: list[str]) -> int:
    return sum("HMMA" in instruction for instruction in instructions)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    nvrtc = ctypes.CDLL(sys.argv[1])
    print("| Card | Rows | Instructions for 32 weights: tensor | other | ms: memory | tensor cores | issue | Bound |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    for card in CARDS:
        for rows in (8, 16, 32):
            with tempfile.NamedTemporaryFile() as cubin:
                Path(cubin.name).write_bytes(compile_matmul(nvrtc, card, rows))
                loop = inner_loop(subprocess.check_output([sys.argv[2], "--print-code", cubin.name], text=True))
            issued = len(loop) * WEIGHTS / RECORD_WEIGHTS
            times = {
                "memory": BYTES / card.gigabytes_a_second / 1e6,
                "tensor cores": 2 * WEIGHTS * rows / card.teraflops / 1e9,
                "issue": issued / (card.multiprocessors * SCHEDULERS * card.gigahertz * 1e6),
            }
            counts = (tensor_count(loop), len(loop) - tensor_count(loop))
            cells = [card.name, "1 to 8" if rows == 8 else str(rows)]
            cells += [f"{32 * count / RECORD_WEIGHTS:.2f}" for count in counts]
            cells += [*(f"{ms:.1f}" for ms in times.values()), max(times, key=times.__getitem__)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
