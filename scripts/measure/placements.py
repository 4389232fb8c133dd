"""Measure placements of the pair that scripts/synthetic/write_27b.py wrote, and judge each against its limit.

usage: python3 -m scripts.measure.placements DRAFTREE MODEL_DIR [--only SECTION ...] [--runs N]

It needs cuda:0 to itself, with 24 GB or more. The exit code is 1 if a figure is over its limit.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from scripts.harness.runs import Document, parser_of
from scripts.measure.costs import Bench, step_ms
from scripts.measure.dense import card_mebibytes

GIB = 2**30
# What the driver keeps for a process beside its allocations: the context, modules and graphs.
CONTEXT_ALLOWANCE = 0.75 * GIB
LONG_PROMPT = 32768


@dataclass
class Figure:
    name: str
    value: str
    passes: bool


def total(document: Document, field: str) -> int:
    return sum(int(site[field]) for site in document["memory"] if site["device"] != "cpu")


def transfers(bench: Bench) -> Iterator[Figure]:
    cases = {"Plain token": ["--budget", "0"], "Step, budget 31": []}
    whole = bench.batch(32, ["--budget", "31"], cases)
    for way, flags in {"peer copies": [], "pinned memory": ["--no-peer-copies"]}.items():
        for name, documents in bench.batch(32, ["--budget", "31", "--device", "cuda:0,cuda:0", *flags], cases).items():
            one, two = step_ms(whole[name]), step_ms(documents)
            same = documents[0]["tokens"] == whole[name][0]["tokens"]
            value = f"{two:.2f} ms against {one:.2f}: {two / one - 1:+.1%}{'' if same else ', with other tokens'}"
            yield Figure(f"{name} on `cuda:0,cuda:0`, {way}", value, same and two < 1.05 * one)


def process_mebibytes(pid: int) -> int:
    """Zero where the driver does not know the process by this number, as in a container."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.run(query, stdout=subprocess.PIPE, text=True).stdout.splitlines())
    return sum(int(row[1]) for row in rows if row[0] == str(pid) and row[1].isdigit())


def driver(bench: Bench) -> Iterator[Figure]:
    for devices in ("cuda:0", "cuda:0,cuda:0"):
        idle, own, card = card_mebibytes(), 0, 0
        command = bench.command(32, "--device", devices, "--budget", "31", "--ctx", "4096", "-n", "128", "--json")
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            # The document fits in the pipe.
            while process.poll() is None:
                own, card = max(own, process_mebibytes(process.pid)), max(card, card_mebibytes() - idle)
            document = json.loads(process.communicate()[0])
        planned, peak, seen = total(document, "planned_bytes"), total(document, "peak_bytes"), (own or card) * 2**20
        value = (
            f"planned {planned / GIB:.2f} GiB, peak {peak / GIB:.2f}, "
            f"{seen / GIB:.2f} by nvidia-smi for the {'process' if own else 'card'}"
        )
        passes = abs(peak - planned) <= 0.01 * planned and 0.97 * planned <= seen <= 1.03 * planned + CONTEXT_ALLOWANCE
        yield Figure(f"Memory on `{devices}`, context 4096", value, passes)


def host(bench: Bench) -> Iterator[Figure]:
    """The kernel's high-water mark. It includes the touched pages of mapped files, so it is an upper bound."""
    with subprocess.Popen(bench.command(32, "--budget", "31", "-n", "4"), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * 1024
    yield Figure("Host memory while loading onto a GPU", f"{peak / GIB:.2f} GiB", status == 0 and peak < 4 * GIB)


def after_long_prompt(bench: Bench, devices: str, cap: float) -> Figure:
    flags = ["--device", devices, "--max-memory", f"{cap}GiB", "-n", "16", "--json"]
    document = json.loads(subprocess.run(bench.command(LONG_PROMPT, *flags), stdout=subprocess.PIPE).stdout)
    name = f"`--device {devices} --max-memory {cap}GiB`, after a 32k prompt"
    if "error" in document:
        return Figure(name, document["error"], False)
    sites = list(zip(document["memory"], document["settings"]["split"], strict=True))
    shares = (f"{layers} layers and {site['peak_bytes'] / GIB:.2f} GiB on {site['device']}" for site, layers in sites)
    times = f"the prompt takes {document['stats']['prefill_ms'] / 1000:.1f} s, and a step {step_ms([document]):.1f} ms"
    within = all(site["peak_bytes"] <= cap * GIB for site, _ in sites if site["device"] != "cpu")
    complete = len(document["prompt_tokens"]) == LONG_PROMPT and len(document["tokens"]) == 16
    return Figure(name, f"{', '.join(shares)}; {times}", within and complete and total(document, "peak_bytes") > 0)


def caps(bench: Bench) -> Iterator[Figure]:
    yield after_long_prompt(bench, "cuda:0", 22)
    yield after_long_prompt(bench, "cuda:0,cuda:0", 11.5)
    yield after_long_prompt(bench, "auto", 7.5)


def refusals(bench: Bench) -> Iterator[Figure]:
    for flags in ("--device cuda:0 --max-memory 10GiB", "--device cuda:0,cuda:0 --max-memory 5GiB"):
        started = time.perf_counter()
        outcome = subprocess.run(
            bench.command(32, "--ctx", "131072", *flags.split()), stderr=subprocess.PIPE, text=True
        )
        seconds = time.perf_counter() - started
        print(outcome.stderr, end="", file=sys.stderr)
        passes = outcome.returncode == 2 and "would fit" in outcome.stderr and seconds < 2
        yield Figure(f"Refusal of `{flags} --ctx 131072`", f"{seconds:.2f} s", passes)


def first_run(bench: Bench) -> Iterator[Figure]:
    """It deletes the recorded results of checks from the kernel cache, which later runs then make again."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kernels = Path(os.environ.get("DRAFTREE_CACHE") or caches / "draftree") / "kernels"

    def run() -> tuple[float, str]:
        command = bench.command(32, "--budget", "31", "-n", "1", "--json")
        outcome = subprocess.run(command, check=True, capture_output=True, text=True)
        return json.loads(outcome.stdout)["stats"]["load_ms"] / 1000, outcome.stderr

    run()
    for record in kernels.glob("*.check"):
        record.unlink()
    (checking, said), (recalling, _) = run(), run()
    print(said, end="", file=sys.stderr)
    passes = "check" not in said and any(kernels.glob("*.check"))
    yield Figure("The first run's check of the kernels, compiling aside", f"{checking - recalling:.1f} s", passes)


SECTIONS: dict[str, Callable[[Bench], Iterator[Figure]]] = {
    section.__name__: section for section in (transfers, driver, host, caps, refusals, first_run)
}


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    bench = Bench(arguments.binary, arguments.folder, arguments.runs, tokens=64, flags=[], size="27b")
    print("| | draftree | |\n|---|---|---|")
    failed = False
    for section in arguments.only:
        for figure in SECTIONS[section](bench):
            print(f"| {figure.name} | {figure.value} | {'ok' if figure.passes else 'FAILED'} |", flush=True)
            failed |= not figure.passes
    sys.exit(failed)


if __name__ == "__main__":
    main()
