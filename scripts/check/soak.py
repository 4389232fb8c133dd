"""Send mixed requests from many clients to `draftree serve` on the tiny pair, a fifth of them bad or abandoned.

It fails unless each good answer equals that of a server with no cache and no draft, each bad request gets a 4xx,
/health always answers, memory stays flat, a client that reads nothing until the end still gets its whole answer, and
all pages and slots come back. Eight requests run at once.
"""

import argparse
import http.client
import itertools
import json
import random
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.harness.runs import FIXTURES, Document
from scripts.harness.server import TINY_ON_CPU, Server, events, wait_until

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
FLAGS = [*TINY_ON_CPU, "--ctx", "4096", "--chat-template", str(FIXTURES.parent / "clients/templates/xml.jinja")]
# It holds only some of the conversations, so they are dropped and read again.
CACHE_MIB = 48
PARALLEL = 8
# Between the second and the last quarter of the requests.
MAX_GROWTH_MIB = 16
# What rightly differs between two answers to one request.
VARYING = {"id", "item_id", "created", "created_at", "draftree", "sequence_number"}
VARYING |= {"input_tokens", "cache_read_input_tokens", "cached_tokens"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
BAD: list[Document] = [{"temperature": -1}, {"seed": "a"}, {"messages": 1, "prompt": {}, "input": 1}, {"top_k": 0.5}]

Request = tuple[str, Document]


def good_request(chance: random.Random) -> Request:
    """Requests share one of a few beginnings, as conversations do."""
    topic = chance.choice("abcd")
    text = "".join(f"{topic}_{line} = load({line})\n" for line in range(chance.choice([1, 3, 30, 34, 38])))
    body: Document = {"stream": chance.random() < 0.5, "enable_thinking": False}
    samplings: list[Document] = [{}, {"temperature": 0.9, "seed": chance.randrange(99)}, {"presence_penalty": 1.5}]
    body |= chance.choice(samplings)
    limit, messages = chance.randint(1, 20), [{"role": "user", "content": text}]
    forced = {"tools": [{"name": "set", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    requests: list[Request] = [
        (CHAT, {"messages": messages, "max_tokens": limit, "logprobs": True, "n": chance.choice([1, 1, 2])}),
        (CHAT, {"messages": messages, "max_tokens": 30, "response_format": {"type": "json_object", "schema": SCHEMA}}),
        (COMPLETIONS, {"prompt": text, "max_tokens": limit, "logprobs": 2, "stop": ["self"]}),
        (RESPONSES, {"input": text, "max_output_tokens": limit, "enable_thinking": True}),
        (MESSAGES, {"messages": messages, "max_tokens": limit}),
        (MESSAGES, {"messages": messages, "max_tokens": 45, **forced}),
    ]
    path, fields = chance.choice(requests)
    return path, body | fields


def lasting(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: lasting(item) for key, item in value.items() if key not in VARYING}
    return [lasting(item) for item in value] if isinstance(value, list) else value


def answer(server: Server, path: str, body: Document) -> Any:
    if not body["stream"]:
        return lasting(server.post(path, body))
    heartbeats = ("ping", "response.in_progress")
    return lasting([event for event in server.stream(path, body) if event.get("type") not in heartbeats])


def one_request(server: Server, cases: list[tuple[Request, Any]], number: int) -> str:
    chance = random.Random(number)
    (path, body), expected = chance.choice(cases)
    if number % 10 == 0:
        spoiled = chance.choice([json.dumps(body).encode()[:-3], *(body | fields for fields in BAD)])
        return "refused" if server.exchange(path, spoiled)[0] == 400 else "FAILED to refuse"
    if number % 10 == 5:
        endless = body | {"max_tokens": 3000, "max_output_tokens": 3000, "ignore_eos": True}
        if chance.random() < 0.5:
            with server.post_unread(path, endless):
                time.sleep(chance.random() / 10)
        else:
            with server.send(path, endless | {"stream": True}) as response:
                list(itertools.islice(events(response), chance.randrange(6)))
        return "abandoned"
    return "equal" if answer(server, path, body) == expected else "FAILED to equal the cold answer"


def resident_mib(server: Server) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]) / 1024


def watch_health(server: Server, finished: threading.Event) -> list[float]:
    waits = []
    while not finished.wait(0.05):
        started = time.perf_counter()
        if server.exchange("/health")[0] != 200:
            raise RuntimeError("/health failed")
        waits.append(time.perf_counter() - started)
    return waits


def soak(server: Server, cases: list[tuple[Request, Any]], clients: int, requests: int) -> bool:
    unread_tokens = min(2 * requests, 4000)
    unread_body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": unread_tokens, "ignore_eos": True}
    unread = server.post_unread(CHAT, unread_body | {"stream": True, "top_logprobs": 20})
    outcomes, memory, finished = Counter[str](), [], threading.Event()
    with ThreadPoolExecutor(clients + 1) as threads:
        health = threads.submit(watch_health, server, finished)
        try:
            for outcome in threads.map(lambda number: one_request(server, cases, number), range(requests)):
                outcomes[outcome] += 1
                memory.append(resident_mib(server))
        finally:
            finished.set()
    wait_until(lambda: not any(server.metrics()[f"requests_{state}"] for state in ("running", "waiting")))
    with unread, http.client.HTTPResponse(unread) as late:
        late.begin()
        late_tokens = list(events(late))[-1]["draftree"]["generated"]

    quarters = [max(memory[requests * at // 4 : requests * (at + 1) // 4]) for at in range(4)]
    metrics, waits = server.metrics(), health.result()
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    print(f"{metrics['cached_tokens_total']:.0f} of {metrics['prompt_tokens_total']:.0f} prompt tokens were cached")
    print(f"/health answered {len(waits)} times, at worst in {max(waits):.3f} s")
    print("peak memory in each quarter, MiB:", ", ".join(f"{peak:.0f}" for peak in quarters))
    print(f"the client that read last got {late_tokens} of {unread_tokens} tokens")
    print(f"{metrics['swaps_total']:.0f} swaps; {metrics['pages_used']:.0f} pages are still in use")
    is_free = metrics["pages_used"] == 0 and metrics["slots_free"] == PARALLEL
    # A short run ends before the cache has filled.
    is_flat = quarters[3] - quarters[1] <= MAX_GROWTH_MIB + (CACHE_MIB if requests < 1000 else 0)
    is_sound = late_tokens == unread_tokens and not any("FAILED" in outcome for outcome in outcomes)
    return is_flat and is_free and is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    chance = random.Random(1)
    requests = [good_request(chance) for _ in range(max(arguments.requests // 20, 8))]
    with Server(arguments.binary, [*FLAGS, "--cache-memory", "0", "--budget", "0", "--parallel", "1"]) as cold:
        cases = [(request, answer(cold, *request)) for request in requests]
    with Server(arguments.binary, [*FLAGS, "--cache-memory", f"{CACHE_MIB}MiB", "--parallel", str(PARALLEL)]) as server:
        sys.exit(0 if soak(server, cases, arguments.clients, arguments.requests) else "the soak failed")


if __name__ == "__main__":
    main()
