"""Measure several clients at once through `draftree serve`, and print the figures as Markdown.

usage: python3 -m scripts.measure.parallel DRAFTREE [--clients N ...] [--budgets B ...] [--rounds N] [--long N]
           [-- FLAGS FOR THE SERVER]

Each client sends one prompt, and the total is all new tokens over the time from the first request to the last answer.
A budget of `none` runs without a draft. With --random the prompts are 64 random digits, for synthetic models, and
otherwise they are the built-in ones. It fails if any answer differs between two budgets or numbers of clients.

With several rounds, each figure is their median. The budgets' servers then take turns, so that a machine whose speed
drifts treats them alike, and memory must hold them all.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

from scripts.harness.runs import Document, built_in_prompts, digits, parse, parser_of
from scripts.harness.server import Server, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ONE_TOKEN = {"prompt": "12345", "max_tokens": 1}


def ask(server: Server, arguments: argparse.Namespace, number: int) -> Document:
    body = {"max_tokens": arguments.tokens, "ignore_eos": True, "temperature": arguments.temperature, "seed": number}
    if arguments.random:
        return server.post(COMPLETIONS, body | {"prompt": digits(64, number)})
    prompts = [row["prompt"] for row in built_in_prompts("quick")]
    return server.post(CHAT, body | {"messages": [{"role": "user", "content": prompts[number % len(prompts)]}]})


def crowd(server: Server, arguments: argparse.Namespace, clients: int) -> tuple[float, list[Document]]:
    """The tokens a second in all, and the answers. Every number of clients answers the same prompts, if it can."""
    count, started = max(clients, arguments.requests), time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        answers = list(threads.map(lambda number: ask(server, arguments, number), range(count)))
    return count * arguments.tokens / (time.perf_counter() - started), answers


def one_token_behind(server: Server, body: Document) -> float:
    """The longest of three waits for a one-token request, while another request runs."""
    waits = []
    with server.post_unread(COMPLETIONS, body):
        wait_until(lambda: server.metrics()["runs_running"])
        for _ in range(3):
            time.sleep(0.4)
            started = time.perf_counter()
            server.post(COMPLETIONS, ONE_TOKEN)
            waits.append(time.perf_counter() - started)
    wait_until(lambda: not server.metrics()["requests_running"])
    return max(waits)


def start(arguments: argparse.Namespace, flags: list[str], budget: str) -> Server:
    own = ["--draft", "none"] if budget == "none" else ["--budget", budget]
    return Server(arguments.binary, [*flags, *own, "--parallel", str(max(arguments.clients))])


def compare(servers: dict[str, Server], arguments: argparse.Namespace, choices: dict[int, set[str]]) -> None:
    """Prints a row for each server and number of clients, and adds each prompt's answers to `choices`."""
    for server in servers.values():
        # The first request pays for measuring the costs, and for a card's low clocks.
        server.post(COMPLETIONS, ONE_TOKEN | {"max_tokens": 16, "ignore_eos": True})
    speeds: dict[tuple[str, int], list[float]] = {}
    stats: dict[tuple[str, int], list[Document]] = {}
    for _, clients, budget in product(range(arguments.rounds), arguments.clients, servers):
        speed, answers = crowd(servers[budget], arguments, clients)
        speeds.setdefault((budget, clients), []).append(speed)
        stats.setdefault((budget, clients), []).extend(answer["draftree"] for answer in answers)
        for number, answer in enumerate(answers):
            choices.setdefault(number, set()).add(json.dumps(answer["choices"]))
    for (budget, clients), found in speeds.items():
        step = statistics.median(own["decode_ms"] / own["steps"] for own in stats[budget, clients])
        kept = statistics.mean(own["tokens_per_step"] for own in stats[budget, clients])
        total = f"{statistics.median(found):.1f} | {min(found):.1f} to {max(found):.1f}"
        print(f"| {budget} | {clients} | {total} | {step:.1f} | {kept:.2f} |", flush=True)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--budgets", nargs="+", default=["none", "auto"])
    parser.add_argument("--requests", type=int, default=1, help="the fewest requests for each figure")
    parser.add_argument("--tokens", type=int, default=256, help="new tokens in each answer")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--long", type=int, help="also time one token behind a long answer and a prompt this long")
    arguments, flags = parse(parser)
    choices: dict[int, set[str]] = {}
    waits = []
    print("| Budget | Clients | Tokens/s in all | Range | Step, ms | Tokens per step |\n|---|---|---|---|---|---|")
    for budgets in [arguments.budgets] if arguments.rounds > 1 else [[budget] for budget in arguments.budgets]:
        with ExitStack() as stack:
            servers = {budget: stack.enter_context(start(arguments, flags, budget)) for budget in budgets}
            compare(servers, arguments, choices)
            for budget, server in servers.items() if arguments.long else ():
                bodies = [{"prompt": "1", "ignore_eos": True}, {"prompt": digits(arguments.long, 0), "max_tokens": 999}]
                answer_wait, prompt_wait = (one_token_behind(server, body) for body in bodies)
                waits.append(f"| {budget} | {answer_wait:.3f} | {prompt_wait:.3f} |")
    if waits:
        print(
            "\n| Budget | One token behind a long answer, s | Behind a long prompt, s |\n|---|---|---|",
            *waits,
            sep="\n",
        )
    sys.exit(0 if all(len(texts) == 1 for texts in choices.values()) else "an answer depends on the load or the draft")


if __name__ == "__main__":
    main()
