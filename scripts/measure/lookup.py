"""Compare `--lookup on` with `off`, and print the figures as Markdown.

usage: python3 -m scripts.measure.lookup DRAFTREE [--rounds N] [--kinds KIND ...] [--long] -- FLAGS OF run

One process answers each built-in prompt both ways, in an order that alternates. A speed is all tokens over all decoding
time. The exit code is 1 if the tokens differ.

With --long it measures what lookup adds to the host's part of a step at a context of 120k. That runs the tiny pair with
a longer context written into a copy of the target, which takes minutes without a GPU. Lookup's work is all on the host,
so the size of the model does not matter.
"""

import statistics
import struct
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from scripts.harness.runs import FIXTURES, ROOT, built_in_prompts, parse, parser_of
from scripts.measure.auto import answer, ratio

WAYS = ["--lookup off", "--lookup on"]
CONTEXT_KEY = b"qwen35.context_length"
HOST_PHASES = ["tree", "accept", "other"]


def gains(command: list[str], kinds: list[str], rounds: int) -> None:
    prompts = defaultdict(list, edit=[row["prompt"] for row in built_in_prompts("edit")])
    for row in built_in_prompts("quick"):
        prompts[row["id"].split("-")[0]].append(row["prompt"])
    print("| Prompts | Tokens/s: off | on | Gain | Tokens/step: off | on |\n|---|--:|--:|--:|--:|--:|")
    for kind in kinds:
        off, on = answer(command, prompts[kind] * rounds, WAYS, 0).values()
        if [run["tokens"] for run in off] != [run["tokens"] for run in on]:
            sys.exit(f"the tokens of {kind} differ")
        slow, fast = (1e3 * ratio(runs, "step_tokens", "decode_ms") for runs in (off, on))
        tokens = " | ".join(f"{ratio(runs, 'step_tokens', 'steps'):.2f}" for runs in (off, on))
        print(f"| {kind} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f} | {tokens} |", flush=True)


def write_long_target(path: Path) -> None:
    model = bytearray((FIXTURES / "target-q4_k_m.gguf").read_bytes())
    # The key's type comes before its value.
    struct.pack_into("<I", model, model.index(CONTEXT_KEY) + len(CONTEXT_KEY) + 4, 1 << 18)
    path.write_bytes(model)


def costs(command: list[str], rounds: int) -> None:
    code = "".join(path.read_text(encoding="utf-8") for path in sorted((ROOT / "src").rglob("*.rs")))[:320_000]
    # A repeat penalty far below one makes the model go on repeating.
    texts = {"Source code": (code, []), "One repeated token": ("0" * 120_000, ["--repeat-penalty", "0.01"])}
    print("| Text | Tokens | Host ms a step: off | on | Tokens a step: off | on |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.NamedTemporaryFile(suffix=".gguf") as target:
        write_long_target(Path(target.name))
        pair = ["-m", target.name, "-d", str(FIXTURES / "dflash-q8_0.gguf"), "--budget", "31"]
        for name, (text, flags) in texts.items():
            ways = answer([*command, *pair, "--raw", "--ignore-eos", "-n", "512", *flags], [text] * rounds, WAYS, 0)
            stats = [[run["stats"] for run in runs] for runs in ways.values()]
            host = (
                statistics.median(sum(run["phases_ms"][part] for part in HOST_PHASES) / run["steps"] for run in runs)
                for runs in stats
            )
            cells = [*(f"{ms:.3f}" for ms in host), *(f"{runs[0]['tokens_per_step']:.1f}" for runs in stats)]
            print(f"| {name} | {len(ways[WAYS[0]][0]['prompt_tokens']):,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", default=["edit", "code", "maths", "prose", "editing"])
    parser.add_argument("--long", action="store_true")
    arguments, flags = parse(parser)
    command = [str(arguments.binary), "run", *flags]
    if arguments.long:
        costs(command, arguments.rounds)
    else:
        gains(command, arguments.kinds, arguments.rounds)


if __name__ == "__main__":
    main()
