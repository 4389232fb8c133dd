"""Compare the block length that --budget auto chooses with blocks of 8 and 16, and print the speeds as Markdown.

usage: python3 -m scripts.measure.blocks DRAFTREE FLAGS OF run

The flags name a DFlash pair whose own block is 8. A round starts one process for each way, which answers the set
`quick`. Each figure is the median of the rounds. The exit code is 1 if `auto` has under 97% of the better speed.
"""

import statistics
import sys

from scripts.harness.runs import Document, built_in_prompts
from scripts.measure.auto import AUTO, answer, ratio

CHOSEN = "chosen"
BLOCKS = {CHOSEN: [], "8": ["--draft-set", "block_size=8"], "16": ["--draft-set", "block_size=16"]}
ROUNDS = 3
LEAST_SHARE = 0.97


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    prompts = [row["prompt"] for row in built_in_prompts("quick")]
    rounds: dict[str, list[list[Document]]] = {block: [] for block in BLOCKS}
    for _ in range(ROUNDS):
        for block, flags in BLOCKS.items():
            rounds[block].append(answer([sys.argv[1], "run", *sys.argv[2:], *flags], prompts, [AUTO], 0)[AUTO])
    print("| Block | tokens/s | range | tokens/step |\n|---|--:|--:|--:|")
    median = {}
    for block, runs in rounds.items():
        speeds = [1e3 * ratio(documents, "step_tokens", "decode_ms") for documents in runs]
        tokens = statistics.median(ratio(documents, "step_tokens", "steps") for documents in runs)
        median[block] = statistics.median(speeds)
        print(f"| {block} | {median[block]:,.0f} | {min(speeds):,.0f} to {max(speeds):,.0f} | {tokens:.2f} |")
    share = median.pop(CHOSEN) / max(median.values())
    print(f"\nThe chosen length has {share:.1%} of the speed of the better block.")
    sys.exit(share < LEAST_SHARE)


if __name__ == "__main__":
    main()
