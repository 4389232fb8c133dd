"""Measure `draftree serve` on the synthetic 27B pair, and print the figures as Markdown.

usage: python3 -m scripts.measure.serve DRAFTREE MODEL_DIR [--conversation N] [--runs N] [--tokens N]
           [-- FLAGS FOR EVERY COMMAND]

Times are the client's, from sending a request to the first token's event. It fails if a cached answer's tokens or
log-probabilities differ from those of a server that caches nothing. Later flags replace earlier ones, so
`-- -m FILE -d FILE --device cpu` measures another pair.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from scripts.harness.runs import FIXTURES, Document, batch, digits, parse, parser_of
from scripts.harness.server import Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TEMPLATE = FIXTURES.parent / "clients" / "templates" / "xml.jinja"
NEW_TOKENS = 200
SHORT_PROMPT = "def fibonacci(n): def fibonacci("


def ask(server: Server, *turns: str) -> tuple[float, Document, list[Document]]:
    """The seconds to the first token, the usage, and the tokens with their log-probabilities."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    body = {"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 0, "enable_thinking": False}
    body |= {"logprobs": True, "top_logprobs": 5, "stream_options": {"include_usage": True}}
    started, times, tokens = time.perf_counter(), [], []
    for chunk in server.stream(CHAT, body):
        for choice in chunk["choices"]:
            if choice["logprobs"]:
                times.append(time.perf_counter() - started)
                tokens += choice["logprobs"]["content"]
    return times[0], chunk["usage"], tokens


def later_turns(warm: Server, cold: Server, length: int) -> bool:
    first, other = digits(length, 1), digits(length, 2)
    second, third = ([first, "Yes.", digits(NEW_TOKENS, seed)] for seed in (3, 4))
    seconds, before, _ = ask(warm, first)
    print(f"| First token of a new conversation of {before['prompt_tokens']:,} tokens | {seconds:.2f} s |")
    at_once = ask(warm, *second)
    ask(warm, other)
    cases = [("at once", second, at_once), ("after another such conversation", third, ask(warm, *third))]
    all_equal = True
    for when, turns, (seconds, usage, tokens) in cases:
        new, cached = usage["prompt_tokens"] - before["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        equal = ask(cold, *turns)[2] == tokens
        verdict = "bits equal a cold server's" if equal else "DIFFERS from a cold server"
        print(f"| Its next turn, {new} tokens longer, {when} | {seconds:.3f} s; {cached:,} cached; {verdict} |")
        all_equal &= equal
    return all_equal


def streamed_speed(server: Server, tokens: int) -> float:
    body = {"prompt": SHORT_PROMPT, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    times = [time.perf_counter() for _ in server.stream(COMPLETIONS, body)]
    return (tokens - 1) / (times[-1] - times[0])


def run_speeds(binary: Path, flags: list[str], tokens: int, runs: int) -> list[float]:
    command = [str(binary), "run", SHORT_PROMPT, "--raw", "--ignore-eos", "-n", str(tokens), *flags]
    return [document["stats"]["tokens_per_second"] for document in batch(command, [[]] * runs)]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conversation", type=int, default=32768, help="tokens in a conversation")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="new tokens in each run for speed")
    arguments, more_flags = parse(parser)
    binary, folder = arguments.binary, arguments.folder
    flags = ["-m", f"{folder}/synthetic-27b-q4_k_m.gguf", "-d", f"{folder}/synthetic-27b-dflash-q8_0.gguf"]
    flags += ["--device", "cuda:0", "--budget", "31", "--ctx", str(arguments.conversation + 1024), *more_flags]

    def start(cache: str) -> Server:
        return Server(binary, [*flags, "--chat-template", TEMPLATE, "--cache-memory", cache])

    print("| | draftree |\n|---|---|")
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        warm, cold = (stack.enter_context(server) for server in threads.map(start, ["16GiB", "0"]))
        streamed = statistics.median(streamed_speed(warm, arguments.tokens) for _ in range(arguments.runs))
        all_equal = later_turns(warm, cold, arguments.conversation)
    direct = statistics.median(run_speeds(binary, flags, arguments.tokens, arguments.runs))
    print(f"| Streaming, against `run` | {streamed:.1f} and {direct:.1f} tokens/s, {streamed / direct - 1:+.1%} |")
    sys.exit(0 if all_equal else "a cached answer differs from the cold one")


if __name__ == "__main__":
    main()
