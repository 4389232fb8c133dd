"""Hold sampled calls of 50 strict tools to Python's `jsonschema`, and measure what 100 of them add to a request.

The model is a stand-in with random weights and the real vocabulary of a `tokenizer.json`, such as SmolLM3's, or else
the tests' tiny one. Neither knows tools, so only the grammar keeps a call valid.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from scripts.harness.runs import FIXTURES, Document
from scripts.harness.server import Server
from scripts.harness.strict_tools import SCHEMAS, sampled_calls

TEMPLATES = FIXTURES.parent / "clients" / "templates"
WIDTH, TOOLS, ROUNDS = 32, 100, 5


def write_stand_in(tokenizer: Path, path: Path) -> None:
    document = json.loads(tokenizer.read_text())
    added = {token["id"]: token for token in document["added_tokens"]}
    spellings = {id: text for text, id in document["model"]["vocab"].items()}
    spellings |= {id: token["content"] for id, token in added.items()}
    tokens = [spellings[id] for id in range(len(spellings))]
    kinds = {id: gguf.TokenType.CONTROL if own["special"] else gguf.TokenType.USER_DEFINED for id, own in added.items()}
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "context_length": 32768, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    for key, size in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(id, gguf.TokenType.NORMAL) for id in range(len(tokens))])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in document["model"]["merges"]])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    matrices = [
        f"blk.0.{name}" for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    ]
    random = np.random.default_rng(1)
    for name, rows in (dict.fromkeys(matrices, WIDTH) | {"token_embd": len(tokens)}).items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, (rows, WIDTH)).astype(np.float32))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def processor_seconds(server: Server) -> float:
    """That of all the server's threads, those that have ended included. Linux names this clock after the process."""
    return time.clock_gettime(~server.process.pid << 3 | 2)


def measure(server: Server) -> None:
    """Compares strict tools with loose ones. Anthropic's protocol gives both the same prompt, which is cached."""

    def cost(tools: list[Document], strict: bool) -> tuple[float, float]:
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool | {"strict": strict} for tool in tools]}
        start = time.perf_counter(), processor_seconds(server)
        server.post("/v1/messages", body | {"max_tokens": 1, "tool_choice": {"type": "any" if strict else "auto"}})
        return time.perf_counter() - start[0], processor_seconds(server) - start[1]

    schemas, firsts, nexts = list(SCHEMAS.values()), [], []
    for round in range(ROUNDS):
        tools = [{"name": f"tool_{round}_{at}", "input_schema": schemas[at % len(schemas)]} for at in range(TOOLS)]
        cost(tools, False)
        first = cost(tools, True)
        loose, strict = np.median([[cost(tools, False), cost(tools, True)] for _ in range(9)], axis=0)
        firsts.append(first - loose)
        nexts.append(strict - loose)
    for label, added in (("a first request", firsts), ("the next", nexts)):
        wall, processor = (1000 * statistics.median(times) for times in zip(*added, strict=True))
        print(f"  {TOOLS} tools add {wall:.1f} ms to {label}, and {processor:.1f} ms of the processor's time")
    print(f"  The very first took {1000 * firsts[0][1]:.1f} ms of the processor's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json; with it, the cost is measured too")
    parser.add_argument("--seeds", type=int, default=10, help="answers for each tool and syntax")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "stand-in.gguf") if arguments.tokenizer else FIXTURES / "target-q4_k_m.gguf"
        if arguments.tokenizer:
            write_stand_in(arguments.tokenizer, model)
        for syntax in ("xml", "json"):
            flags = ["-m", str(model), "-d", "ngram", "--budget", "3", "--device", "cpu", "--threads", "1"]
            with Server(arguments.binary, [*flags, "--chat-template", TEMPLATES / f"{syntax}.jinja"]) as server:
                print(f"{syntax}:")
                if arguments.tokenizer:
                    measure(server)
                calls = list(sampled_calls(server, range(arguments.seeds)))
            cut = [name for name, call in calls if call is None]
            print(f"  {len(calls) - len(cut)} calls are valid, and {len(cut)} were cut off: {sorted(set(cut))}")


if __name__ == "__main__":
    main()
