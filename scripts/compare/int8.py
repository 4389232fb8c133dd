"""Hold the error of `--prefill int8` against llama.cpp's, on a GGUF file of the Llama architecture.

usage: python3 -m scripts.compare.int8 DRAFTREE MODEL.gguf [--characters N] [--llama-cpp] [--scale-chunks N]
           [-- FLAGS FOR THE SERVER]

numpy runs the file's own weights in f32, and again with the rounding of kernels/int8.cu. The text is the built-in
prompts. Each figure is the mean distance of a log-probability from that in f32: the best token's, and the next token's.

With flags for the server, such as `--device cuda:0`, the real kernels read the text too. With --llama-cpp, so does
llama-results from the PATH, and the exit code is 1 if int8 errs more than 1.3 times as much. Needs gguf and numpy.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from scripts.harness.runs import batch, built_in_prompts, parse, parser_of
from scripts.harness.server import Server

Array = NDArray[np.float32]
# It multiplies rows with a matrix, and is told whether the matrix has six bits or fewer.
Multiply = Callable[[Array, Array, bool], Array]

# This mirrors kernels/int8/slab.cuh.
CHUNK = 128
HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 7) / np.float32(CHUNK**0.5)
MOST_RATIO = 1.3


def rotated_int8(rows: Array, scale_chunks: int) -> Array:
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % (scale_chunks * CHUNK))])
    chunks = (padded.reshape(-1, CHUNK) @ HADAMARD).reshape(-1, scale_chunks * CHUNK)
    scales = np.abs(chunks).max(1, keepdims=True) / 127 + 1e-30
    return np.asarray(np.rint(chunks / scales) * scales, np.float32).reshape(padded.shape)


def in_f32(rows: Array, matrix: Array, _is_narrow: bool) -> Array:
    return rows @ matrix.T


def in_int8(scale_chunks: int, rows: Array, matrix: Array, is_narrow: bool) -> Array:
    return rotated_int8(rows, scale_chunks) @ rotated_int8(matrix, scale_chunks).T if is_narrow else rows @ matrix.T


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


class Llama:
    def __init__(self, path: Path) -> None:
        self.file = gguf.GGUFReader(path)
        self.tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in self.file.tensors}

    def setting(self, key: str) -> float:
        return float(self.file.fields[f"llama.{key}"].contents())

    def weights(self, name: str) -> Array:
        return np.asarray(gguf.dequantize(self.tensors[name].data, self.tensors[name].tensor_type), np.float32)

    def norm(self, rows: Array, name: str) -> Array:
        squares = (rows * rows).mean(-1, keepdims=True) + self.setting("attention.layer_norm_rms_epsilon")
        return np.asarray(rows / np.sqrt(squares) * self.weights(name))

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        count, size = len(queries), queries.shape[1] // int(self.setting("attention.head_count"))
        angles = np.outer(np.arange(count), self.setting("rope.freq_base") ** (-np.arange(0, size, 2) / size))
        turns = np.exp(1j * angles).astype(np.complex64)[:, None]
        queries, keys = (
            (rows.reshape(count, -1, size).view(np.complex64) * turns).view(np.float32) for rows in (queries, keys)
        )
        values, mixed = values.reshape(count, -1, size), np.empty_like(queries)
        mask = np.triu(np.full((count, count), -np.inf, np.float32), 1)
        for head in range(queries.shape[1]):
            own = head * keys.shape[1] // queries.shape[1]
            scores = queries[:, head] / size**0.5 @ keys[:, own].T + mask
            shares = np.exp(scores - scores.max(1, keepdims=True))
            mixed[:, head] = shares @ values[:, own] / shares.sum(1, keepdims=True)
        return mixed.reshape(count, -1)

    def layer(self, stream: Array, index: int, multiply: Multiply) -> Array:
        def project(rows: Array, name: str) -> Array:
            tensor = self.tensors[f"blk.{index}.{name}"]
            return multiply(rows, self.weights(f"blk.{index}.{name}"), tensor.n_bytes < tensor.n_elements)

        normed = self.norm(stream, f"blk.{index}.attn_norm")
        stream = stream + project(self.attend(*(project(normed, f"attn_{name}") for name in "qkv")), "attn_output")
        normed = self.norm(stream, f"blk.{index}.ffn_norm")
        gate, up = project(normed, "ffn_gate"), project(normed, "ffn_up")
        return stream + project(gate * up * (1 + np.tanh(gate / 2)) / 2, "ffn_down")

    def logprobs(self, tokens: list[int], multiply: Multiply) -> Array:
        stream = self.weights("token_embd")[tokens]
        for index in range(int(self.setting("block_count"))):
            stream = self.layer(stream, index, multiply)
        output = self.weights("output" if "output" in self.tensors else "token_embd")
        return log_softmax(self.norm(stream, "output_norm") @ output.T)


def of_llama_cpp(model: Path, text: str, tokens: list[int]) -> Array:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as results:
        # With 32 rows or more, a build with BLAS would multiply in f32, and not in llama.cpp's own arithmetic.
        flags = ["-c", "4096", "-b", "4096", "-ub", "16", "--no-escape", "-p", text, "-o", results.name]
        subprocess.run(["llama-results", "-m", model, *flags], check=True, stderr=subprocess.DEVNULL)
        found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results.name).tensors}
    if found["tokens"].tolist() != tokens:
        sys.exit("llama.cpp read other tokens")
    return log_softmax(found["logits"].reshape(len(tokens), -1))


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--characters", type=int, default=7600, help="the default gives over 2,000 tokens")
    parser.add_argument("--llama-cpp", action="store_true")
    parser.add_argument("--scale-chunks", type=int, default=1, help="that share a scale: 2 for the hopper kernels")
    arguments, flags = parse(parser)
    text = "\n\n".join(row["prompt"] for row in built_in_prompts("quick") + built_in_prompts("edit"))
    text = text[: arguments.characters].strip()
    common = ["-m", str(arguments.model), "-d", "none"]
    run = [arguments.binary, "run", *common, "--device", "cpu", "--raw", "-n", "1", "-p", text]
    tokens, model = batch(run, [[]])[0]["prompt_tokens"], Llama(arguments.model)

    exact = model.logprobs(tokens, in_f32)[:-1]
    picks = [(np.arange(len(exact)), chosen) for chosen in (exact.argmax(1), np.array(tokens[1:]))]
    print(f"| Over {len(exact):,} tokens | The best token | The next token |\n|---|--:|--:|")

    def report(name: str, logprobs: Array) -> list[float]:
        errors = [float(np.abs(logprobs[pick] - exact[pick]).mean()) for pick in picks]
        print(f"| {name} | {errors[0]:.4f} | {errors[1]:.4f} |", flush=True)
        return errors

    simulated = report("int8, simulated", model.logprobs(tokens, functools.partial(in_int8, arguments.scale_chunks)))
    for arithmetic in ("int8", "f16") if flags else ():
        with Server(arguments.binary, [*common, *flags, "--prefill", arithmetic]) as server:
            answer = server.post("/v1/completions", {"prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": 0})
        found = np.array(answer["choices"][0]["logprobs"]["token_logprobs"][1:])
        print(f"| `--prefill {arithmetic}` | | {np.abs(found - exact[picks[1]]).mean():.4f} |", flush=True)
    if arguments.llama_cpp:
        theirs = report("llama.cpp", of_llama_cpp(arguments.model, text, tokens))
        sys.exit(any(own > MOST_RATIO * other for own, other in zip(simulated, theirs, strict=True)))


if __name__ == "__main__":
    main()
