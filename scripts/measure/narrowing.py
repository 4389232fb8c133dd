"""Compare the tokens per step of a draft that has been made cheaper with those of its file, as Markdown.

usage: python3 -m scripts.measure.narrowing DRAFTREE HUMANEVAL.jsonl.gz [--keys narrow scan] -- FLAGS OF run

The flags name the pair, and the keys are those of --draft-set to turn off and on. It continues each problem of the set,
with trees of 15 nodes and no lookup. The exit code is 1 if any answer differs, or if the cheaper
draft keeps less than 98% of the tokens per step.
"""

import gzip
import json
import sys

from scripts.harness.runs import batch, parse, parser_of
from scripts.measure.auto import ratio

COMMON = ["--raw", "-n", "96", "--ignore-eos", "--budget", "15", "--lookup", "off"]
LEAST_SHARE = 0.98


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("problems")
    parser.add_argument("--keys", nargs="+", default=["narrow"], choices=["narrow", "scan"])
    arguments, flags = parse(parser)
    with gzip.open(arguments.problems) as file:
        prompts = [json.loads(line)["prompt"] for line in file]
    ways = {
        "Greedy": [["--temperature", "0", "-p", prompt] for prompt in prompts],
        "Sampled": [["--temperature", "0.7", "--seed", str(seed), "-p", prompt] for seed, prompt in enumerate(prompts)],
    }
    print("| | Tokens a step, as stored | Cheaper | Share |\n|---|--:|--:|--:|")
    shares = []
    for way, lines in ways.items():
        command = [arguments.binary, "run", *COMMON, *flags]
        settings = ([f"--draft-set={key}={value}" for key in arguments.keys] for value in ("false", "true"))
        stored, narrowed = (batch([*command, *words], lines) for words in settings)
        if [run["tokens"] for run in stored] != [run["tokens"] for run in narrowed]:
            sys.exit("the cheaper draft changed an answer")
        before, after = (ratio(runs, "step_tokens", "steps") for runs in (stored, narrowed))
        shares.append(after / before)
        print(f"| {way} | {before:.2f} | {after:.2f} | {shares[-1]:.1%} |", flush=True)
    sys.exit(min(shares) < LEAST_SHARE)


if __name__ == "__main__":
    main()
