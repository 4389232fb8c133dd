"""Measure the costs of docs/performance.md on the synthetic 35B pair, and print them as Markdown.

usage: python3 -m scripts.measure.experts DRAFTREE MODEL_DIR [--only SECTION ...] [--runs N] [--tokens N]
           [-- FLAGS FOR EVERY RUN]

Every run samples at temperature 1, since greedy text loops and so needs few experts. The section `two_cards` needs
`python3 -m scripts.synthetic.write_moe --size 122b-a10b`, and runs only when --only names it. It fails if a cache
changes any bit.
"""

import statistics
import sys
from dataclasses import replace

from scripts.harness.runs import Document
from scripts.measure.costs import Bench, Figures, main, prefill_speed, prompt, share_of_plain_speed, step_time

SMALL_CARD = ["--max-memory", "7.5GiB"]
PCIE_4_BYTES_PER_MS = 25e6


def traffic(documents: list[Document]) -> str:
    stats = [document["stats"] for document in documents]
    hits, misses, uploaded = (
        sum(run["experts"][name] for run in stats) for name in ("hits", "misses", "uploaded_bytes")
    )
    each = uploaded / sum(run["steps"] for run in stats)
    return (
        f"{hits / (hits + misses):.1%} hits, {each / 1e6:.0f} MB a step, {each / PCIE_4_BYTES_PER_MS:.1f} ms at 25 GB/s"
    )


def memory(document: Document) -> str:
    def site(own: Document) -> str:
        sizes = f"{own['planned_bytes'] / 2**30:.3f} GiB planned, {own['peak_bytes'] / 2**30:.3f} at the peak"
        return f"{sizes}, {own['experts']['on_card']} of {own['experts']['experts']} experts"

    return "; ".join(map(site, document["memory"]))


def resident(bench: Bench) -> Figures:
    cases = {"Plain token": ["--budget", "0"], "Step, budget 7": ["--budget", "7"], "Step, budget 15": []}
    results = bench.batch(32, ["--budget", "15"], cases | {"": ["-n", "1", "-p", prompt(4096)]})
    for name, documents in results.items():
        yield (name, step_time(documents)) if name else ("Prefill of 4,096", prefill_speed(documents))
    yield "Memory", memory(results[""][0])


def cached(bench: Bench) -> Figures:
    plain = replace(bench, draft="none", tokens=512).batch(32, SMALL_CARD, {"": []})[""]
    yield "7.5 GiB: plain token, over 512", f"{step_time(plain)}; {traffic(plain)}; {memory(plain[0])}"
    cases = {"step": ["-n", "64"], "prefill": ["-n", "1", "-p", prompt(4096)]}
    step, prefill = bench.batch(32, ["--budget", "3", *SMALL_CARD], cases).values()
    yield "7.5 GiB: step, budget 3", f"{step_time(step)}; {traffic(step)}; {memory(step[0])}"
    yield "7.5 GiB: prefill of 4,096", prefill_speed(prefill)


def auto(bench: Bench) -> Figures:
    for name, flags in (("All on the card", []), ("7.5 GiB", SMALL_CARD)):
        yield f"{name}: `--budget auto`, of plain speed", share_of_plain_speed(replace(bench, tokens=256), flags)


def launch(bench: Bench) -> Figures:
    seconds = statistics.median(bench.seconds_to_first_token(SMALL_CARD, {}) for _ in range(bench.runs))
    yield "7.5 GiB: launch to first token, file cached", f"{seconds:.1f} s"


def two_cards(bench: Bench) -> Figures:
    bench = replace(bench, size="122b-a10b", runs=1, tokens=24)
    common = ["--device", "cuda:0,cuda:0", "--max-memory", "11.5GiB", "--budget", "3", "--logprobs", "2"]
    ways = {"pinned": [], "pinning refused": ["--no-pinning"], "8 GiB of host memory": ["--host-memory", "8GiB"]}
    runs = {name: bench.batch(32, common + flags, {"": []})[""] for name, flags in ways.items()}
    yield f"122B, --split {runs['pinned'][0]['settings']['split']}", memory(runs["pinned"][0])
    for name, documents in runs.items():
        if documents[0]["logprobs"] != runs["pinned"][0]["logprobs"]:
            sys.exit(f"the bits differ with {name}")
        yield f"122B, step at budget 3, {name}", f"{step_time(documents)}; {traffic(documents)}; the same bits"


if __name__ == "__main__":
    main(__doc__, "35b-a3b", [resident, cached, auto, launch], [two_cards], ["--temperature", "1"])
