"""Compare --budget auto with fixed budgets and with --draft none, and print the speeds as Markdown.

usage: python3 -m scripts.measure.auto DRAFTREE [--budgets N ...] [--chains N ...] [--rounds N] [--prompt TEXT ...]
           -- FLAGS OF run

The flags name the pair and the device, as in: -- -m target.gguf -d draft.gguf --device cuda:0 -n 128

A round starts one process with the draft and one without. Each answers every prompt, in every way in turn, after one
answer that is not timed. So `auto` starts each round knowing only its stored costs. A speed is all tokens over all
decoding time of a round, and each figure is the median of the rounds. The exit code is 1 if any tokens differ from
those of --draft none, or if `auto` has less than 95% of the best other speed.
"""

import statistics
import sys

from scripts.harness.runs import Document, batch, built_in_prompts, parse, parser_of

AUTO, PLAIN = "--budget auto", "--draft none"
LEAST_SHARE = 0.95


def answer(command: list[str], prompts: list[str], ways: list[str], turn: int) -> dict[str, list[Document]]:
    """Each prompt starts with the next way, so that drift hits all alike."""
    order = [
        (prompt, ways[(turn + first + step) % len(ways)])
        for first, prompt in enumerate(prompts)
        for step in range(len(ways))
    ]
    lines = [["--budget", "0", "-n", "8", "--", prompts[0]]]
    lines += [[*([] if way == PLAIN else way.split()), "--", prompt] for prompt, way in order]
    documents: dict[str, list[Document]] = {way: [] for way in ways}
    for (_, way), document in zip(order, batch(command, lines)[1:], strict=True):
        documents[way].append(document)
    return documents


def ratio(documents: list[Document], counts: str, unit: str) -> float:
    stats = [document["stats"] for document in documents]
    return float(sum(sum(run[counts]) for run in stats) / sum(run[unit] for run in stats))


def phases(documents: list[Document]) -> str:
    stats = [document["stats"] for document in documents]
    totals = (sum(run["phases_ms"][name] for run in stats) for name in ("draft", "tree", "verify"))
    return ", ".join(f"{total / sum(run['steps'] for run in stats):.3f}" for total in totals)


def report(rounds: list[dict[str, list[Document]]], ways: list[str]) -> float:
    """Prints the table, and returns the speed of `auto` as a share of the best other."""
    speeds = {way: [1e3 * ratio(answers[way], "step_tokens", "decode_ms") for answers in rounds] for way in ways}
    median = {way: statistics.median(speeds[way]) for way in ways}
    print("| | tokens/s | range | speed-up | tokens/step | tree size | ms/step: draft, tree, verify |")
    print("|---" + "|---:" * 6 + "|")
    for way in ways:
        documents = [document for answers in rounds for document in answers[way]]
        tokens, nodes = (ratio(documents, counts, "steps") for counts in ("step_tokens", "step_nodes"))
        spread = f"{min(speeds[way]):.1f} to {max(speeds[way]):.1f}"
        speedup = median[way] / median[PLAIN]
        figures = f"{median[way]:.1f} | {spread} | {speedup:.3f} | {tokens:.2f} | {nodes:.1f}"
        print(f"| `{way}` | {figures} | {phases(documents)} |")
    best = max((way for way in ways if way != AUTO), key=median.__getitem__)
    print(f"\n`auto` has {median[AUTO] / median[best]:.1%} of the speed of `{best}`.")
    return median[AUTO] / median[best]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--budgets", type=int, nargs="*", default=[3, 7, 15, 31, 63], help="of trees")
    parser.add_argument("--chains", type=int, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", action="append", help="may be repeated; by default the first of the set quick")
    parser.add_argument("--limit", type=int, default=4, help="how many of those")
    arguments, flags = parse(parser)
    prompts = arguments.prompt or [row["prompt"] for row in built_in_prompts("quick")[: arguments.limit]]
    drafted = [f"--budget {n}" for n in arguments.budgets] + [f"--chain --budget {n}" for n in arguments.chains]
    drafted.append(AUTO)
    command = [str(arguments.binary), "run", *flags]
    # The engine is loaded with room for the largest budget, and for all that `auto` may take.
    largest = max([*arguments.budgets, *arguments.chains, 63])
    processes = [([*command, "--budget", str(largest)], drafted), ([*command, "--draft", "none"], [PLAIN])]

    rounds = []
    for turn in range(arguments.rounds):
        answers: dict[str, list[Document]] = {}
        for process, ways in processes[:: -1 if turn % 2 else 1]:
            answers |= answer(process, prompts, ways, turn)
        for way in drafted:
            if [run["tokens"] for run in answers[way]] != [run["tokens"] for run in answers[PLAIN]]:
                sys.exit(f"the tokens of {way} differ from those of {PLAIN} (sampling needs a --seed)")
        rounds.append(answers)
    sys.exit(report(rounds, [PLAIN, *drafted]) < LEAST_SHARE)


if __name__ == "__main__":
    main()
