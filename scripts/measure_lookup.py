#!/usr/bin/env python3
"""Compare `--lookup on` with `off` under `--budget auto`, on the built-in prompts, and print the speeds as Markdown.

usage: measure_lookup.py DRAFTREE [--rounds N] [--kinds KIND ...] -- FLAGS OF run

One process answers each prompt both ways, in an order that alternates. A speed is all tokens over all decoding time.
The exit code is 1 if the tokens differ.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from measure_auto import QUICK, answer, ratio

WAYS = ["--lookup off", "--lookup on"]


def main() -> None:
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", default=["edit", "code", "maths", "prose", "editing"])
    arguments = parser.parse_args(words[:cut])
    prompts = defaultdict(list)
    for path in (QUICK.with_stem("edit"), QUICK):
        for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            prompts[row["id"].split("-")[0] if path == QUICK else "edit"].append(row["prompt"])

    command = [str(arguments.binary.resolve()), "run", *words[cut + 1 :]]
    print("| Prompts | Tokens/s: off | on | Gain | Tokens/step: off | on |\n|---|--:|--:|--:|--:|--:|")
    for kind in arguments.kinds:
        off, on = answer(command, prompts[kind] * arguments.rounds, WAYS, 0).values()
        if [run["tokens"] for run in off] != [run["tokens"] for run in on]:
            sys.exit(f"the tokens of {kind} differ")
        slow, fast = (1e3 * ratio(runs, "step_tokens", "decode_ms") for runs in (off, on))
        tokens = " | ".join(f"{ratio(runs, 'step_tokens', 'steps'):.2f}" for runs in (off, on))
        print(f"| {kind} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f} | {tokens} |", flush=True)


if __name__ == "__main__":
    main()
