"""Times draftree and llama.cpp in turn on the same GGUF file, and prints a Markdown table of medians.

Plain decoding and passes of several rows start at a nearly empty context in both engines. A pass is a whole forward
pass: draftree computes logits for each of its rows, and llama-bench only for the last.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Milliseconds = dict[str, float]

DECODING = "Plain decoding, per token"
PREFILL = "Prefill, per token"
STEP = "Whole step with the draft"
SHORT_PROMPT = "def fibonacci(n):"
SENTENCE = "A small model guesses the next words, and a large one checks all of the guesses at once. "


class Failure(Exception):
    """An engine could not be run."""


@dataclass(frozen=True)
class Settings:
    llama_cpp: Path
    draftree: Path
    model: Path
    draft: Path | None
    device: str
    threads: int
    rounds: int
    tokens: int
    prompt_sentences: int
    rows: list[int]
    kernels: str | None


def pass_name(rows: int) -> str:
    return f"Pass of {rows} rows"


def execute(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise Failure(f"{command[0]} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done


def execute_json(command: list[str]) -> Any:
    try:
        return json.loads(execute(command).stdout)
    except json.JSONDecodeError as error:
        raise Failure(f"{command[0]} printed no JSON: {error}") from error


def run_draftree(settings: Settings, prompt: str, tokens: int, *flags: str) -> Any:
    command = [str(settings.draftree.absolute()), "run", "--model", str(settings.model), "--device", settings.device]
    command += ["--threads", str(settings.threads), "--max-tokens", str(tokens), "--raw", "--ignore-eos", "--json"]
    command += ["--kernels", settings.kernels] if settings.kernels else []
    report = execute_json([*command, *flags, prompt])
    if report["finish_reason"] != "length":
        raise Failure(f"draftree stopped early: {report['finish_reason']}")
    return report


def time_draftree(settings: Settings) -> tuple[Milliseconds, int]:
    """Also returns the length of the long prompt, which llama.cpp is then given too."""
    plain = run_draftree(settings, SHORT_PROMPT, settings.tokens + 1, "--draft", "none")["stats"]
    long = run_draftree(settings, SENTENCE * settings.prompt_sentences, 1, "--draft", "none")
    prompt_tokens = len(long["prompt_tokens"])
    times = {DECODING: plain["decode_ms"] / plain["steps"], PREFILL: long["stats"]["prefill_ms"] / prompt_tokens}
    for rows in settings.rows:
        # A scripted chain that is always wrong gives every step the same number of rows.
        flags = ["--draft", "none", "--budget", str(rows - 1), "--script", f"0/{rows - 1}"]
        stats = run_draftree(settings, SHORT_PROMPT, settings.tokens // 2 + 1, *flags)["stats"]
        if set(stats["step_nodes"]) != {rows - 1}:
            raise Failure(f"draftree did not run passes of {rows} rows: its trees had {stats['step_nodes']} nodes")
        times[pass_name(rows)] = stats["phases_ms"]["verify"] / stats["steps"]
    if settings.draft:
        stats = run_draftree(settings, SHORT_PROMPT, settings.tokens + 1, "--draft", str(settings.draft))["stats"]
        name = f"{STEP} ({stats['drafted'] / stats['steps']:.0f} nodes, {stats['tokens_per_step']:.2f} tokens)"
        times[name] = stats["decode_ms"] / stats["steps"]
    return times, prompt_tokens


def llama_tool(settings: Settings, name: str) -> Path | None:
    places = (settings.llama_cpp.absolute() / folder / name for folder in (".", "bin", "build/bin"))
    return next((place for place in places if place.is_file()), None)


def llama_command(settings: Settings, tool: Path) -> list[str]:
    device = settings.device.replace("cuda:", "CUDA")
    placement = ["-ngl", "0"] if device == "cpu" else ["-ngl", "999", "-dev", device]
    return [str(tool), "-m", str(settings.model), "-t", str(settings.threads), *placement]


def time_llama_cpp(settings: Settings, bench: Path, prompt_tokens: int) -> tuple[Milliseconds, str]:
    """Also returns the build's name."""
    command = [*llama_command(settings, bench), "-o", "json"]
    command += [] if settings.device == "cpu" else ["-fa", "1"]
    long = execute_json([*command, "-p", str(prompt_tokens), "-n", str(settings.tokens), "-r", "1"])
    passes = execute_json([*command, "-p", ",".join(map(str, settings.rows)), "-n", "0", "-r", "8"])
    times = {pass_name(test["n_prompt"]): test["avg_ns"] / 1e6 for test in passes}
    for test in long:
        times[DECODING if test["n_gen"] else PREFILL] = test["avg_ns"] / 1e6 / (test["n_gen"] or test["n_prompt"])
    if settings.device == "cpu" and "BLAS" in long[0]["backends"]:
        raise Failure("this build of llama.cpp multiplies through BLAS, which halves its speed; use one without")
    return times, str(long[0]["build_commit"])


def instruction_sets(settings: Settings) -> str:
    """Packaged builds may lack AVX, which makes any ratio on the CPU meaningless."""
    tool = llama_tool(settings, "llama-completion")
    if tool is None:
        return "unknown, as the build has no llama-completion"
    log = execute([*llama_command(settings, tool), "-p", "a", "-n", "1", "-c", "64", "-no-cnv"]).stderr
    found = re.search(r"system_info:.*CPU : (.*)", log)
    features = re.findall(r"(\w+) = 1", found[1]) if found else []
    weak = "SSE3" in features and "AVX2" not in features
    return (" ".join(features) or "unknown") + (". **This build has no AVX2, so the ratios mean little**" * weak)


def medians(rounds: list[Milliseconds]) -> Milliseconds:
    names = dict.fromkeys(name for times in rounds for name in times)
    return {name: statistics.median(times[name] for times in rounds if name in times) for name in names}


def table(ours: Milliseconds, theirs: Milliseconds) -> str:
    lines = ["| Measure | draftree, ms | llama.cpp, ms | Speed ratio | draftree, in plain tokens |"]
    lines += ["|---|--:|--:|--:|--:|"]
    for name, time in ours.items():
        peer = f"{theirs[name]:.2f} | {theirs[name] / time:.2f}" if name in theirs else "- | -"
        lines.append(f"| {name} | {time:.2f} | {peer} | {time / ours[DECODING]:.2f} |")
    return "\n".join(lines)


def compare(settings: Settings) -> str:
    bench = llama_tool(settings, "llama-bench")
    if bench is None:
        raise Failure(f"there is no llama-bench in {settings.llama_cpp}, nor in its bin or build/bin")
    ours, theirs = [], []
    for index in range(settings.rounds):
        print(f"round {index + 1} of {settings.rounds}", file=sys.stderr)
        times, prompt_tokens = time_draftree(settings)
        ours.append(times)
        times, build = time_llama_cpp(settings, bench, prompt_tokens)
        theirs.append(times)
    notes = f"{settings.model.name} on {settings.device} with {settings.threads} threads: "
    notes += f"medians of {settings.rounds} rounds, {settings.tokens} new tokens, a prompt of {prompt_tokens}. "
    notes += f"A ratio above 1 means that draftree is faster than llama.cpp {build}."
    if settings.device == "cpu":
        notes += f" Its CPU features: {instruction_sets(settings)}."
    return f"{table(medians(ours), medians(theirs))}\n\n{notes}"


def parse_arguments() -> Settings:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of a llama.cpp build")
    parser.add_argument("--draftree", type=Path, required=True, help="a release build of draftree")
    parser.add_argument("--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--draft", type=Path, help="also time draftree's whole step with this draft")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda:N")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each engine (default 3)")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to decode (default 64)")
    parser.add_argument("--prompt-sentences", type=int, default=25, help="of about 20 tokens each (default 25)")
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 8, 16], help="sizes of passes (default 4 8 16)")
    parser.add_argument("--kernels", help="force a set of draftree's kernels, such as avx2")
    settings = Settings(**vars(parser.parse_args()))
    if not re.fullmatch(r"cpu|cuda:\d+", settings.device):
        parser.error("--device must be cpu or cuda:N")
    if min(settings.threads, settings.rounds, settings.tokens - 1, settings.prompt_sentences) < 1:
        parser.error("--threads, --rounds and --prompt-sentences must be at least 1, and --tokens at least 2")
    if not all(2 <= rows <= 256 for rows in settings.rows):
        parser.error("--rows must be from 2 to 256")
    return settings


if __name__ == "__main__":
    try:
        print(compare(parse_arguments()))
    except Failure as failure:
        sys.exit(f"error: {failure}")
