#!/usr/bin/env python3
"""Measure what lookup adds to the host's part of a step at a context of 120k, and print it as Markdown.

usage: measure_lookup_cost.py DRAFTREE [FLAGS OF run]

It runs the tiny pair with a longer context written into a copy of the target, which takes minutes without a GPU.
Lookup's work is all on the host, so the size of the model does not matter.
"""

import statistics
import struct
import sys
import tempfile
from pathlib import Path

from measure_auto import answer
from serving.server import FIXTURES

KEY = b"qwen35.context_length"
WAYS = ["--lookup off", "--lookup on"]
ROUNDS = 3
HOST_PHASES = ["tree", "accept", "other"]


def write_long_target(path: Path) -> None:
    model = bytearray((FIXTURES / "target-q4_k_m.gguf").read_bytes())
    # The key's type comes before its value.
    struct.pack_into("<I", model, model.index(KEY) + len(KEY) + 4, 1 << 18)
    path.write_bytes(model)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sources = sorted((FIXTURES.parents[1] / "src").rglob("*.rs"))
    code = "".join(path.read_text(encoding="utf-8") for path in sources)[:320_000]
    # A repeat penalty far below one makes the model go on repeating.
    texts = {"Source code": (code, []), "One repeated token": ("0" * 120_000, ["--repeat-penalty", "0.01"])}
    print("| Text | Tokens | Host ms a step: off | on | Tokens a step: off | on |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.NamedTemporaryFile(suffix=".gguf") as target:
        write_long_target(Path(target.name))
        command = [sys.argv[1], "run", "-m", target.name, "-d", str(FIXTURES / "dflash-q8_0.gguf"), "--budget", "31"]
        command += ["--raw", "--ignore-eos", "-n", "512", *sys.argv[2:]]
        for name, (text, flags) in texts.items():
            ways = answer(command + flags, [text] * ROUNDS, WAYS, 0).values()
            stats = [[run["stats"] for run in runs] for runs in ways]
            host = (
                statistics.median(sum(run["phases_ms"][part] for part in HOST_PHASES) / run["steps"] for run in runs)
                for runs in stats
            )
            cells = [*(f"{ms:.3f}" for ms in host), *(f"{runs[0]['tokens_per_step']:.1f}" for runs in stats)]
            print(f"| {name} | {len(next(iter(ways))[0]['prompt_tokens']):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
