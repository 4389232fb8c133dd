"""Holds the maths grader against math-verify, on seeded rewritings and slight changes of MATH-500's answers.

Needs `pip install math-verify`. Prints each disagreement, and fails if more than 1% of the verdicts differ.
"""

import argparse
import gzip
import importlib
import json
import random
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

Edit = Callable[[str, random.Random], str]
INTEGER = r"(?<![\d._{^])\d+(?![\d.,_])|(?<=\{)\d+(?=\})"
FRACTION = r"\\d?frac\{(\d+)\}\{(\d+)\}"


def one_of(pattern: str, replace: Callable[[re.Match[str], random.Random], str]) -> Edit:
    """An edit of one match of the pattern, chosen at random. With no match, the answer comes back as it was."""

    def edit(answer: str, rng: random.Random) -> str:
        matches = list(re.finditer(pattern, answer))
        if not matches:
            return answer
        match = rng.choice(matches)
        return answer[: match.start()] + replace(match, rng) + answer[match.end() :]

    return edit


def widened(match: re.Match[str], rng: random.Random) -> str:
    factor = rng.randint(2, 9)
    return rf"\frac{{{int(match[1]) * factor}}}{{{int(match[2]) * factor}}}"


def as_sum(match: re.Match[str], rng: random.Random) -> str:
    part = rng.randint(1, 20)
    return f"{int(match[0]) + part} - {part}"


REWRITINGS: list[Edit] = [
    one_of(FRACTION, widened),
    one_of(r"^\\d?frac\{(\d+)\}\{(\d+)\}$", lambda match, _: f"{match[1]}/{match[2]}"),
    one_of(r"^\\d?frac\{(\d+)\}\{(2|4|5|8|10|16|20|25|40)\}$", lambda match, _: str(int(match[1]) / int(match[2]))),
    one_of(r"\\frac", lambda _, rng: rng.choice([r"\dfrac", r"\tfrac"])),
    one_of(r"^-?\d+$", as_sum),
    one_of(r"^-?\d+$", lambda match, _: f"{match[0]}.0"),
    one_of(r"^-?\d+$", lambda match, _: rf"\frac{{{3 * int(match[0])}}}{{3}}"),
    one_of(r"^\d{1,4}$", lambda match, _: rf"\sqrt{{{int(match[0]) ** 2}}}"),
    one_of(r"^\d{4,}$", lambda match, _: f"{int(match[0]):,}"),
    one_of(r"^-?\d+$", lambda match, rng: f"{rng.choice('xnk')} = {match[0]}"),
    one_of(r"^-?\d+$", lambda match, rng: rf"{match[0]} \text{{ {rng.choice(['units', 'cm', 'ways'])}}}"),
    one_of(r"(?<![\d.])(\d) ?\\sqrt\{(\d+)\}", lambda match, _: rf"\sqrt{{{int(match[1]) ** 2 * int(match[2])}}}"),
    one_of(r"^([\w^]+) ?\+ ?([\w^]+)$", lambda match, _: f"{match[2]} + {match[1]}"),
    one_of(r"^(-?\d+), ?(-?\d+)$", lambda match, _: f"{match[2]}, {match[1]}"),
    one_of(r"^([(\[])([^()]*)([)\]])$", lambda match, _: rf"\left{match[1]} {match[2]} \right{match[3]}"),
    one_of(r"\^\\circ|\\\$|\\%", lambda _, __: ""),
    one_of(r" *([+=,]) *(?!\\!|\d{3})", lambda match, _: f"{match[1]} "),
]
CHANGES: list[Edit] = [
    one_of(INTEGER, lambda match, _: str(int(match[0]) + 1)),
    one_of(INTEGER, lambda match, _: str(int(match[0]) * 10)),
    one_of(r"\d", lambda match, rng: str(int(match[0]) % 9 + 1)),
    one_of(r"^[\d\\]", lambda match, _: f"-{match[0]}"),
    one_of(r"[-+]", lambda match, _: "+" if match[0] == "-" else "-"),
    one_of(FRACTION, lambda match, _: rf"\frac{{{match[2]}}}{{{match[1]}}}"),
    one_of(r"\\sqrt(?=\{)|\\pi", lambda _, __: ""),
    one_of(r"[)\]]$", lambda match, _: ")" if match[0] == "]" else "]"),
    one_of(r"^\((-?\d+), ?(-?\d+)\)$", lambda match, _: f"({match[2]}, {match[1]})"),
    one_of(r"^-?\d+$", lambda match, _: f"{match[0]}.01"),
]


def make_rows(answers: list[str], count: int, rng: random.Random) -> list[dict[str, str]]:
    """Half are rewritten and half are changed."""
    rows: dict[tuple[str, str], None] = {}
    while len(rows) < count:
        answer = rng.choice(answers)
        edited = rng.choice(CHANGES if len(rows) % 2 else REWRITINGS)(answer, rng)
        if edited != answer:
            rows[answer, edited] = None
    return [{"answer": answer, "output": rf"So it is $\boxed{{{edited}}}$."} for answer, edited in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draftree", help="the binary")
    parser.add_argument("math500", type=Path, help="math500.jsonl.gz")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    peer = importlib.import_module("math_verify")

    answers = [json.loads(line)["answer"] for line in gzip.decompress(arguments.math500.read_bytes()).splitlines()]
    rows = make_rows(answers, arguments.count, random.Random(arguments.seed))
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    graded = subprocess.check_output([arguments.draftree, "grade", "math500", "-"], input=lines, text=True)
    differing = 0
    for row in map(json.loads, graded.splitlines()):
        if row["correct"] != peer.verify(peer.parse(f"${row['answer']}$"), peer.parse(row["output"])):
            differing += 1
            print(f"only {'draftree' if row['correct'] else 'math-verify'} accepts {row['output']} for {row['answer']}")
    print(f"{len(rows) - differing} of {len(rows)} verdicts agree")
    sys.exit(100 * differing > len(rows))


if __name__ == "__main__":
    main()
