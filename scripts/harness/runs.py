"""What the scripts share: the checkout's folders, their command lines, and many runs of one loaded model."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Document = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"


def parser_of(description: str | None) -> argparse.ArgumentParser:
    """The parser of a script whose first argument is draftree's binary."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=lambda name: Path(name).resolve())
    return parser


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[str]]:
    """The script's own arguments, and the flags after `--`, which are for draftree."""
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    return parser.parse_args(words[:cut]), words[cut + 1 :]


def batch(command: Sequence[str | Path], lines: Iterable[list[str]]) -> list[Document]:
    """Loads the models of a `run` command once, and runs it with the further words of each line."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps(words) + "\n" for words in lines)
        file.flush()
        run = subprocess.run(
            [*command, "-q", "--json", "--batch", file.name], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
    if run.returncode:
        sys.exit(f"draftree exited with {run.returncode}")
    return [json.loads(line) for line in run.stdout.splitlines()]


def built_in_prompts(name: str) -> list[Document]:
    return [json.loads(line) for line in (ROOT / "bench" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def digits(count: int, seed: int) -> str:
    """Each digit is one token, in the synthetic vocabulary as in Qwen's."""
    return "".join(random.Random(seed).choices("0123456789", k=count))
