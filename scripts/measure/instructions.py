"""Count the instructions in the inner loops of the matmuls and of attention, and work out what binds each card.

usage: python3 -m scripts.measure.instructions LIBNVRTC NVDISASM

Both must be of CUDA 12.8 or 12.9, which know sm_70 and sm_120. The result is a table in Markdown.
The times are arithmetic for a 27B model in Q4_K_M, from nominal rates. No card is needed, and none is measured.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from scripts.harness.runs import ROOT

KERNELS = ROOT / "kernels"
WEIGHTS, BYTES = 25.6e9, 16.0e9
# A prompt's rows skip the output matrix.
LAYER_WEIGHTS, LAYER_BYTES = 24.3e9, 15.0e9
# For each token of the context, over 16 layers with 24 query heads and 4 KV heads of 256.
CACHE_BYTES, ATTENTION_OPERATIONS = 16 * 4 * 256 * 2 * 2, 16 * 24 * 256 * 2 * 2
PROMPT, F16_PASS_ROWS = 4096, 1024
SCHEDULERS = 4


class Card(NamedTuple):
    name: str
    target: str
    # MMA_KIND, COPY_KIND, EARLY_LAUNCH and HALF_SUMS, as in src/backend/cuda/variant.rs.
    variant: tuple[int, int, int, int]
    multiprocessors: int
    gigahertz: float
    gigabytes_a_second: float
    # The tensor cores' rate with f32 sums.
    teraflops: float


CARDS = [
    Card("RTX 3060", "sm_86", (3, 1, 0, 1), 28, 1.78, 360, 25.5),
    Card("RTX 3090", "sm_86", (3, 1, 0, 1), 82, 1.70, 936, 71),
    Card("RTX 4090", "sm_89", (3, 1, 0, 1), 128, 2.52, 1008, 165),
    Card("RTX 5090", "sm_120a", (3, 2, 1, 1), 170, 2.41, 1792, 210),
]
V100 = Card("V100", "sm_70", (1, 0, 0, 0), 80, 1.53, 900, 125)

# The operations in one tensor instruction, and the cards' rate for it in units of that with f32 sums.
TENSOR_INSTRUCTIONS = {
    "HMMA.884.F32": (512, 1),
    "HMMA.16816.F32": (4096, 1),
    "HMMA.16816.F16": (4096, 2),
    "IMMA.16832.S8": (8192, 4),
}


class Kernel(NamedTuple):
    file: str
    function: str
    # These are what src/backend/cuda/sources.rs defines for the 27B model.
    constants: tuple[str, ...]
    # The turns of a loop over tensor instructions that lies inside the main one.
    inner_turns: int = 1


class Work(NamedTuple):
    name: str
    kernel: Kernel
    operations: float
    traffic: float


Q4_K = "EACH_TYPE(X) X(12, Q4_K, 0, 0)"
F16_HEAD = ("WIDTH 256", "KEY_BITS 16", "VALUE_BITS 16", "IS_ROTATED false")
ATTENTION = Kernel("attention.cu", "attend", (*F16_HEAD, "TILE 32", "QUERY_WARPS 4"), inner_turns=4)
F16_GEMM = Kernel("gemm.cu", "gemm", ("ROWS 128", Q4_K, "INT8 0"))
INT8_GEMM = Kernel("gemm.cu", "gemm", ("ROWS 128", "EACH_TYPE(X)", "INT8 1"))
STEP_MATMULS = [
    Work(
        f"Matmuls of {name} rows",
        Kernel("matmul.cu", "matmul", (f"ROWS {rows}", Q4_K, "IS_GATED 0")),
        2 * WEIGHTS * rows,
        BYTES,
    )
    for name, rows in (("1 to 8", 8), ("32", 32))
]
WORKS = [
    *STEP_MATMULS,
    Work("Attention of 32 rows, at 4k", ATTENTION, ATTENTION_OPERATIONS * 32 * 4096, CACHE_BYTES * 4096),
    Work("Attention of 32 rows, at 120k", ATTENTION, ATTENTION_OPERATIONS * 32 * 120e3, CACHE_BYTES * 120e3),
    Work("Matmuls of a prefill, in f16", F16_GEMM, 2 * LAYER_WEIGHTS * PROMPT, LAYER_BYTES * PROMPT / F16_PASS_ROWS),
    # Each weight is written in int8, and read again.
    Work("Matmuls of a prefill, in int8", INT8_GEMM, 2 * LAYER_WEIGHTS * PROMPT, LAYER_BYTES + 2 * LAYER_WEIGHTS),
]


def compile_kernel(nvrtc: ctypes.CDLL, card: Card, kernel: Kernel) -> bytes:
    variant = zip(("MMA_KIND", "COPY_KIND", "EARLY_LAUNCH", "HALF_SUMS"), card.variant, strict=True)
    constants = [*(f"{name} {value}" for name, value in variant), *kernel.constants, "SLAB_ROWS 64", "MIRRORED(Name)"]
    lines = [f"#define {constant}" for constant in constants]
    included = set()

    def include(path: str) -> None:
        included.add(path)
        for line in (KERNELS / path).read_text(encoding="utf-8").splitlines():
            if not line.startswith("#include "):
                lines.append(line)
            elif line.split('"')[1] not in included:
                include(line.split('"')[1])

    include(kernel.file)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), "\n".join(lines).encode(), kernel.file.encode(), 0, None, None)
    options = [b"--std=c++17", b"--fmad=false", f"--gpu-architecture={card.target}".encode()]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(f"{kernel.file} does not compile for {card.target}")
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin.raw


def main_loop(listing: str, kernel: Kernel) -> Counter[str]:
    """A warp's instructions in one turn of the shortest loop that holds every tensor instruction, by their kind."""
    code = listing.split(f"\n.text.{kernel.function}:")[1].split(".section")[0]
    kinds: list[str] = []
    labels, loops = {}, []
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(.*?);", code, re.MULTILINE):
        if label:
            labels[label] = len(kinds)
            continue
        kinds.append(next((kind for kind in TENSOR_INSTRUCTIONS if kind in instruction), "other"))
        if (branch := re.search(r"BRA.*`\((\S+)\)", instruction)) and branch[1] in labels:
            loops.append(Counter(kinds[labels[branch[1]] :]))
    loops.sort(key=Counter.total)
    main = next(loop for loop in loops if tensor_count(loop) == tensor_count(Counter(kinds)))
    inner = next(loop for loop in loops if tensor_count(loop))
    return sum([inner] * (kernel.inner_turns - 1), main)


def tensor_count(loop: Counter[str]) -> int:
    return loop.total() - loop["other"]


def bounds(card: Card, work: Work, loop: Counter[str]) -> dict[str, float]:
    """The milliseconds that each of three limits would take alone."""
    used = [(loop[kind] * operations, rate) for kind, (operations, rate) in TENSOR_INSTRUCTIONS.items()]
    turns = work.operations / sum(operations for operations, _ in used)
    return {
        "memory": work.traffic / card.gigabytes_a_second / 1e6,
        "tensor cores": turns * sum(operations / rate for operations, rate in used) / card.teraflops / 1e9,
        "issue": turns * loop.total() / (card.multiprocessors * SCHEDULERS * card.gigahertz * 1e6),
    }


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    nvrtc = ctypes.CDLL(sys.argv[1])
    print(
        "| Card | Work | Other instructions for each tensor one | Memory, ms | Tensor cores, ms | Issue, ms | Bound |"
    )
    print("|---|---|--:|--:|--:|--:|---|")
    for card, works in [*((card, WORKS) for card in CARDS), (V100, STEP_MATMULS)]:
        for work in works:
            with tempfile.NamedTemporaryFile() as cubin:
                Path(cubin.name).write_bytes(compile_kernel(nvrtc, card, work.kernel))
                listing = subprocess.check_output([sys.argv[2], "--print-code", cubin.name], text=True)
            loop = main_loop(listing, work.kernel)
            times = bounds(card, work, loop)
            cells = [card.name if work is works[0] else "", work.name, f"{loop['other'] / tensor_count(loop):.1f}"]
            cells += [f"{ms:,.{int(ms < 100)}f}" for ms in times.values()]
            print(f"| {' | '.join(cells)} | {max(times, key=times.__getitem__)} |", flush=True)


if __name__ == "__main__":
    main()
