"""Score a small multiple-choice task with lm-eval through `draftree serve`, and compare with transformers in f32.

Needs lm-eval[api], torch and transformers. It fails if a choice's log-likelihood is off by over 0.05 per token.
Quantised weights alone can be off by more, so give it the checkpoint as an F16 file from llama.cpp's converter.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.harness.runs import Document
from scripts.harness.server import Server

TOLERANCE = 0.05
# The first choice is the right one.
QUESTIONS = {
    "What do bees make?": ["honey from nectar", "paper from cotton", "glass from sand"],
    "Which planet is closest to the Sun?": ["the planet Mercury", "the planet Neptune", "the Moon of Earth"],
    "What happens to water at zero degrees Celsius?": ["It freezes into ice.", "It boils away.", "It catches fire."],
    "What does a compiler do?": ["It translates source code.", "It cools the processor.", "It prints photographs."],
    "How many legs does a spider have?": ["It has eight legs.", "It has two legs.", "It has 100 legs."],
    "Where is the café in which Zoë sits, if she sees the Eiffel Tower?": [
        "in Paris, France",
        "in São Paulo",
        "in 東京",
    ],
}


def evaluate(server: Server, repository: str, folder: Path) -> list[Document]:
    rows = [json.dumps({"question": question, "choices": choices}) + "\n" for question, choices in QUESTIONS.items()]
    (folder / "questions.jsonl").write_text("".join(rows))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    (folder / "small.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--batch_size", "4", "--log_samples"]
    command += ["--model_args", f"base_url={server.url}/v1/completions,model=local,tokenizer={repository}"]
    subprocess.run([*command, "--tasks", str(folder / "small.yaml"), "--output_path", str(folder)], check=True)
    (samples,) = folder.rglob("samples_*.jsonl")
    return [json.loads(line) for line in samples.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", help="the checkpoint's GGUF file")
    parser.add_argument("repository", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    flags = ["-m", arguments.model, "--ctx", "2048", "--threads", "1"]
    with Server(arguments.binary, flags) as server, tempfile.TemporaryDirectory() as folder:
        samples = evaluate(server, arguments.repository, Path(folder))

    tokenizer = AutoTokenizer.from_pretrained(arguments.repository)
    model = AutoModelForCausalLM.from_pretrained(arguments.repository, dtype=torch.float32).requires_grad_(False)
    errors = []
    for sample in samples:
        for texts, (likelihood, _) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True):
            context, choice = texts.values()
            start, tokens = len(tokenizer.encode(context)), tokenizer.encode(context + choice)
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
            expected = sum(float(logprobs[at - 1, tokens[at]]) for at in range(start, len(tokens)))
            errors.append(abs(float(likelihood) - expected) / (len(tokens) - start))
    print(f"{len(errors)} choices, off per token by {sum(errors) / len(errors):.4f}, and at worst {max(errors):.4f}")
    sys.exit(0 if max(errors) <= TOLERANCE else f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
