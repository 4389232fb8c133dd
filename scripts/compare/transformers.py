"""Give the mean error of draftree's log-probabilities on an imported model, against transformers in f32.

    python3 -m scripts.compare.transformers --write-batch prompts.jsonl
    draftree run -m MODEL -d none --batch prompts.jsonl --json --logprobs 1 > runs.jsonl
    python3 -m scripts.compare.transformers CHECKPOINT runs.jsonl [MORE_RUNS ...] [--llama-cpp MODEL.gguf]

The reference has the checkpoint's weights as Q8_0 leaves them, and reads each run's own tokens. With --llama-cpp,
llama-server from the PATH reads those of the first file too. Needs gguf, torch and transformers.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM

from scripts.fixtures.requantised import best_next, server
from scripts.fixtures.smollm2 import PROMPTS
from scripts.harness.runs import ROOT, Document

NEW_TOKENS = 48
LONG_PROMPT_TOKENS = 2000
LICENCE = ROOT / "LICENSE-APACHE"


def write_batch(path: Path) -> None:
    long = ("Sum up this licence:\n\n" + " ".join(LICENCE.read_text().split()), True)
    flags = ["-n", str(NEW_TOKENS), "--ignore-eos"]
    lines = [[*flags, *([] if chat else ["--raw"]), "-p", prompt] for prompt, chat in [*PROMPTS, long]]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def load(checkpoint: str) -> Any:
    model, kind = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "router" not in name:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind)))
    return model


def expected(model: Any, run: Document) -> list[float]:
    """The reference's log-probability of each of the run's tokens."""
    tokens = run["tokens"]
    logits = model(torch.tensor([run["prompt_tokens"] + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    return [float(row[token]) for row, token in zip(logits.double().log_softmax(-1), tokens, strict=True)]


def report(name: str, runs: list[Document], found: list[list[float]], wanted: list[list[float]]) -> None:
    errors: dict[bool, list[float]] = {False: [], True: []}
    for run, ours, theirs in zip(runs, found, wanted, strict=True):
        is_long = len(run["prompt_tokens"]) >= LONG_PROMPT_TOKENS
        errors[is_long] += [abs(own - other) for own, other in zip(ours, theirs, strict=True)]
    cells = [f"{statistics.mean(own):.4f} over {len(own)} tokens" if own else "" for own in errors.values()]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def of_llama_cpp(address: str, run: Document) -> list[float]:
    texts = (run["prompt_tokens"] + run["tokens"][:at] for at in range(len(run["tokens"])))
    return [dict(best_next(address, text, 40, True))[token] for text, token in zip(texts, run["tokens"], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--write-batch", type=Path)
    parser.add_argument("--llama-cpp", type=Path)
    arguments = parser.parse_args()
    if arguments.write_batch:
        return write_batch(arguments.write_batch)
    if not arguments.runs:
        parser.error("name a checkpoint and a file of runs")
    torch.set_grad_enabled(False)
    model = load(arguments.checkpoint)
    print(f"| | Short prompts | After {LONG_PROMPT_TOKENS:,} tokens |\n|---|---|---|")
    for path in arguments.runs:
        runs = [json.loads(line) for line in path.read_text().splitlines()]
        wanted = [expected(model, run) for run in runs]
        report(path.name, runs, [[best[0][1] for best in run["logprobs"]] for run in runs], wanted)
        if arguments.llama_cpp and path == arguments.runs[0]:
            with server(arguments.llama_cpp, ["-c", "4096", "-ctk", "f16", "-ctv", "f16"]) as address:
                report("llama.cpp", runs, [of_llama_cpp(address, run) for run in runs], wanted)


if __name__ == "__main__":
    main()
