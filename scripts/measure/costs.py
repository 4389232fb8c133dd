"""Times `draftree run` on synthetic files. A step is decode_ms / steps, and each figure is the median of the runs."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.harness.runs import Document, batch, parse, parser_of

Figures = Iterator[tuple[str, str]]


def prompt(tokens: int) -> str:
    """The synthetic vocabulary spells each byte as one token."""
    return "".join(random.Random(1).choices([chr(code) for code in range(48, 123)], k=tokens))


@dataclass
class Bench:
    binary: Path
    folder: Path
    runs: int
    tokens: int
    flags: list[str]
    size: str
    target: str = "q4_k_m"
    # The name of a file, or `mtp` for the target's own head, or `none`.
    draft: str = "dflash-q8_0"

    def file(self, name: str) -> str:
        return name if name in ("mtp", "none") else str(self.folder / f"synthetic-{self.size}-{name}.gguf")

    def command(self, prompt_tokens: int, *flags: str) -> list[str]:
        run = [str(self.binary), "run", "-p", prompt(prompt_tokens), "--raw", "--ignore-eos", "-q"]
        run += ["--device", "cuda:0", "--lookup", "off"]
        return [*run, "-m", self.file(self.target), "-d", self.file(self.draft), *self.flags, *flags]

    def batch(self, prompt_tokens: int, common: list[str], cases: dict[str, list[str]]) -> dict[str, list[Document]]:
        """Loads once, and takes the cases in turn so that drift hits all alike. Each round has its own seed."""
        seeds = [["--seed", str(run)] if "--temperature" in self.flags else [] for run in range(self.runs)]
        lines = [seed + words for seed in seeds for words in cases.values()]
        documents = batch(self.command(prompt_tokens, "-n", str(self.tokens), *common), lines)
        return {name: documents[index :: len(cases)] for index, name in enumerate(cases)}

    def seconds_to_first_token(self, flags: Sequence[str], environment: dict[str, str]) -> float:
        started = time.perf_counter()
        command = self.command(32, *flags, "-n", "4")
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
            assert process.stdout
            first = process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
        if process.returncode or not first:
            sys.exit("the run failed")
        return seconds


Section = Callable[[Bench], Figures]


def step_ms(documents: list[Document]) -> float:
    return float(statistics.median(run["stats"]["decode_ms"] / run["stats"]["steps"] for run in documents))


def step_time(documents: list[Document]) -> str:
    stats, step = [document["stats"] for document in documents], step_ms(documents)
    phases = {
        name: statistics.median(run["phases_ms"][name] / run["steps"] for run in stats)
        for name in stats[0]["phases_ms"]
    }
    return f"{step:.2f} ms ({', '.join(f'{name} {ms:.2f}' for name, ms in phases.items() if ms >= 0.005)})"


def prefill_speed(documents: list[Document]) -> str:
    milliseconds = statistics.median(document["stats"]["prefill_ms"] for document in documents)
    return f"{len(documents[0]['prompt_tokens']) * 1e3 / milliseconds:,.0f} tokens/s ({milliseconds:,.1f} ms)"


def share_of_plain_speed(bench: Bench, flags: list[str]) -> str:
    """Of `--budget auto`, when no guess is right. Loops would help lookup, and shared noise would help the draft."""
    flags = ["--temperature", "0", "--presence-penalty", "100", "--lookup", "on", *flags]
    cases = {"plain": ["--budget", "0"], "auto": []}
    plain, auto = ([run["stats"] for run in runs] for runs in bench.batch(32, flags, cases).values())
    slow, fast = (statistics.median(run["tokens_per_second"] for run in runs) for runs in (plain, auto))
    return f"{fast / slow:.1%}, with {sum(run['accepted'] for run in auto)} guesses accepted"


def main(description: str | None, size: str, usual: list[Section], others: list[Section], flags: list[str]) -> None:
    """Prints the figures of the sections that the command line asks for, as Markdown."""
    parser, sections = parser_of(description), {section.__name__: section for section in usual + others}
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=sections, default=[section.__name__ for section in usual])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="new tokens in each run")
    arguments, more_flags = parse(parser)
    bench = Bench(arguments.binary, arguments.folder, arguments.runs, arguments.tokens, flags + more_flags, size)
    print("| | draftree |\n|---|---|")
    for section in arguments.only:
        for name, figure in sections[section](bench):
            print(f"| {name} | {figure} |", flush=True)
