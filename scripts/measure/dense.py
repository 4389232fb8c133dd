"""Measure the costs of docs/performance.md on the synthetic 27B pair, and print them as Markdown.

usage: python3 -m scripts.measure.dense DRAFTREE MODEL_DIR [--only SECTION ...] [--runs N] [--tokens N]
           [-- FLAGS FOR EVERY RUN]

A step is decode_ms / steps; each figure is the median of the runs. The weights are random, so these are costs and say
nothing about acceptance. The sections `mixes` and `drafts` need `python3 -m scripts.synthetic.write_27b --files all`,
and they and `streamed` run only when --only names them.
"""

import json
import statistics
import subprocess
import tempfile
import threading
from dataclasses import replace

from scripts.harness.runs import Document
from scripts.measure.costs import Bench, Figures, main, prefill_speed, prompt, share_of_plain_speed, step_ms, step_time

BUDGETS = (15, 22, 31, 63, 127, 191, 255)
PROMPTS = (5, 200, 300, 600, 1000, 4096)
SAMPLED = ["--temperature", "0.7", "--seed", "1", "--top-p", "0.95"]
# Twelve levels of two nodes, the rest of the budget hung below them, and seven tokens kept.
SCRIPTED = ["--script", "6/12x2+"]
PENALTIES = ["--presence-penalty", "1.5", "--frequency-penalty", "0.1", "--repeat-penalty", "1.1"]
SCHEMA = {"type": "array", "minItems": 200, "items": {"type": "string"}}


def steps(bench: Bench) -> Figures:
    cases = {"Plain token": ["--budget", "0"]} | {f"Step, budget {n}": ["--budget", str(n)] for n in BUDGETS}
    for name, documents in bench.batch(32, ["--budget", "255"], cases).items():
        yield name, step_time(documents)


def harder_steps(bench: Bench) -> Figures:
    cases = {
        "Step, budget 31, greedy": [],
        "The same, scripted: 12 deep, 7 accepted": SCRIPTED,
        "The same, temperature 0.7, top-k 20, top-p 0.95": [*SAMPLED, "--top-k", "20"],
        "The same, temperature 0.7, top-p 0.95": SAMPLED,
    }
    with tempfile.NamedTemporaryFile("w") as schema:
        json.dump(SCHEMA, schema)
        schema.flush()
        cases |= {"The same, with penalties": PENALTIES, "The same, with a schema": ["--json-schema", schema.name]}
        results = bench.batch(32, ["--budget", "31"], cases)
    for name, documents in results.items():
        change = step_ms(documents) / step_ms(results["Step, budget 31, greedy"]) - 1
        nodes = statistics.mean(documents[0]["stats"]["step_nodes"])
        yield name, f"{step_time(documents)}, {change:+.1%}, {nodes:.1f} nodes"


def forced(bench: Bench) -> Figures:
    """The kernels of other cards."""
    cases = {"Plain token": ["--budget", "0"], "Step, budget 15": ["--budget", "15"], "Step, budget 31": []}
    cases[""] = ["-n", "1", "-p", prompt(4096)]
    for kernels in ("blackwell", "ampere", "turing"):
        for name, documents in bench.batch(32, ["--budget", "31", "--kernels", kernels], cases).items():
            figure = step_time(documents) if name else prefill_speed(documents)
            yield f"{name or 'Prefill of 4,096'}, `{kernels}` kernels forced", figure


def mixes(bench: Bench) -> Figures:
    cases = {"Plain token": ["--budget", "0"], "Step, budget 31": []}
    usual: dict[str, float] = {}
    for target in ("q4_k_m", "ud-q4_k_m", "ud-q2_k_xl"):
        for name, documents in replace(bench, target=target).batch(32, ["--budget", "31"], cases).items():
            change = step_ms(documents) / usual.setdefault(name, step_ms(documents)) - 1
            yield f"{name}, {target.upper()}", f"{step_time(documents)}, {change:+.1%}"


def drafts(bench: Bench) -> Figures:
    pairs = [
        ("DFlash2", "q4_k_m", "dflash2-q4_k_m", 7),
        ("MTP side file", "q4_k_m", "mtp-q4_0", 4),
        ("UD-Q4_K_M, DFlash2", "ud-q4_k_m", "dflash2-q4_k_m", 7),
        ("UD-Q4_K_M, its own MTP head", "ud-q4_k_m", "mtp", 4),
    ]
    for title, target, draft, chain in pairs:
        cases = {f"chain of {chain}": ["--chain", "--budget", str(chain)], "tree of 31": []}
        for name, documents in replace(bench, target=target, draft=draft).batch(32, ["--budget", "31"], cases).items():
            yield f"Step, {title}, {name}", step_time(documents)


def cheaper_draft(bench: Bench) -> Figures:
    for keys in (["narrow", "scan"], ["scan"], []):
        flags = [f"--draft-set={key}=false" for key in keys]
        yield f"Step, budget 15 {' '.join(flags)}", step_time(bench.batch(32, ["--budget", "15", *flags], {"": []})[""])


def contexts(bench: Bench) -> Figures:
    """One run each, as the prompts take so long."""
    cases = {f"{thousands}k": ["-p", prompt(thousands * 1000)] for thousands in (8, 120)}
    with_room = ["--budget", "31", "--ctx", str(120_000 + bench.tokens)]
    for name, documents in replace(bench, runs=1).batch(32, with_room, cases).items():
        yield f"Step, budget 31, after {name}", step_time(documents)
        yield f"Prefill of {name}", prefill_speed(documents)


def cache_types(bench: Bench) -> Figures:
    for kind in ("q8_0", "q8_0,q4_0", "q4_0"):
        documents = replace(bench, runs=1).batch(120_000, ["--budget", "31", "--kv-type", kind], {"": []})[""]
        yield f"Step, budget 31, after 120k, `{kind}`", step_time(documents)
        yield f"Prefill of 120k, `{kind}`", prefill_speed(documents)


def streamed(bench: Bench) -> Figures:
    """A card that holds only part of the model. Each figure has its upload, and that time on slower buses."""

    def uploads(documents: list[Document]) -> str:
        site = documents[0]["memory"][0]
        size, share = site["streamed_bytes"], site["peak_bytes"] / site["planned_bytes"]
        projections = ", ".join(f"{size / rate / 1e6:.0f} ms at {rate} GB/s" for rate in (25, 12))
        return f"streams {size / 1e9:.2f} GB (a projection: {projections}); the peak is {share:.2%} of the plan"

    bench, long_prompt = replace(bench, tokens=min(bench.tokens, 12)), ["-n", "1", "-p", prompt(4096)]
    for limit, budget in (("11GiB", "127"), ("11GiB", "255"), ("7GiB", "127"), ("15GiB", "127")):
        flags = ["--max-memory", limit, "--ctx", "4200", "--budget", budget]
        step, prompts = bench.batch(32, flags, {"step": [], "prefill": long_prompt}).values()
        yield f"Step, budget {budget}, in {limit}", f"{step_time(step)}; {uploads(step)}"
        yield "Prefill of 4,096 there", prefill_speed(prompts)
    plain = replace(bench, draft="none").batch(32, ["--max-memory", "11GiB", "--ctx", "4200"], {"": []})[""]
    yield "Plain token, no draft, in 11GiB", f"{step_time(plain)}; {uploads(plain)}"


def prefill(bench: Bench) -> Figures:
    flags, cases = ["--budget", "31", "-n", "1"], {f"{tokens:,}": ["-p", prompt(tokens)] for tokens in PROMPTS}
    for name, documents in bench.batch(32, flags, cases).items():
        yield f"Prefill of {name}", prefill_speed(documents)


def auto(bench: Bench) -> Figures:
    yield "`--budget auto`, of plain speed", share_of_plain_speed(replace(bench, tokens=256), [])


def launch(bench: Bench) -> Figures:
    with tempfile.TemporaryDirectory() as cache:
        flags, environment = ["--budget", "31"], {"DRAFTREE_CACHE": cache}
        cold, *warm = (bench.seconds_to_first_token(flags, environment) for _ in range(1 + bench.runs))
    yield "Launch to first token, kernels and files cached", f"{statistics.median(warm):.1f} s"
    yield "The same, compiling the kernels (one run)", f"{cold:.1f} s"


def card_mebibytes() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, check=True, stdout=subprocess.PIPE, text=True).stdout)


def memory(bench: Bench) -> Figures:
    readings, finished = [card_mebibytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.1):
            readings.append(card_mebibytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        command = bench.command(3900, "--budget", "31", "--ctx", "4096", "-n", "128", "--json")
        document = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    finally:
        finished.set()
        watcher.join()
    own, driver = document["memory"][0]["peak_bytes"] / 2**30, (max(readings) - readings[0]) / 2**10
    yield "Peak memory, budget 31, a full context of 4,096", f"{own:.2f} GiB ({driver:.2f} by nvidia-smi)"


if __name__ == "__main__":
    main(
        __doc__,
        "27b",
        [steps, harder_steps, forced, prefill, contexts, cache_types, cheaper_draft, auto, launch, memory],
        [mixes, drafts, streamed],
        [],
    )
