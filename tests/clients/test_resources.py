"""Neither a large answer, nor a lack of memory, nor a log that nobody reads stops the server."""

import fcntl
import json
import os
import re
import resource
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import TestCase

from scripts.harness.server import TINY_ON_CPU, Endpoint

from .harness import BINARY, BODIES, CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, code, serve, template
from .prompts import counts, user

MIB = 1 << 20


def status_bytes(process, name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@contextmanager
def started(*flags, **options):
    command = [BINARY, "serve", "--port", "0", *TINY_ON_CPU, "--ctx", "2048", "--chat-template", template("xml")]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, **options) as process:
        try:
            yield process, Endpoint(int(process.stdout.readline().rsplit(b":", 1)[1]))
        finally:
            process.kill()


class Memory(TestCase):
    def test_log_probabilities_take_memory_near_the_size_of_their_text(self):
        echoed = {"prompt": [[7] * 500] * 12, "echo": True, "logprobs": 20, "max_tokens": 0}
        cases = [
            (CHAT, {"messages": HELLO, "n": 8, "top_logprobs": 20}),
            (CHAT, {"messages": HELLO, "n": 8, "top_logprobs": 20, "stream": True}),
            (RESPONSES, {"input": "Hello", "top_logprobs": 20, "think": False}),
            (COMPLETIONS, echoed),
        ]
        for path, body in cases:
            flags = ["-d", "ngram", "--budget", "31", "--cache-memory", "0", "--parallel", "1"]
            with serve(*flags, replies=["0, " * (500 if path == RESPONSES else 100)]) as server:
                server.post(COMPLETIONS, echoed | {"prompt": [7] * 500, "logprobs": 0})
                server.post(CHAT, BODIES[CHAT])
                before = status_bytes(server.process, "VmHWM")
                with server.send(path, body) as response:
                    size = len(response.read())
                self.assertGreater(size, 1.5 * MIB, path)
                self.assertLess(status_bytes(server.process, "VmHWM") - before, 2 * size + 8 * MIB, body)

    def test_the_cache_keeps_within_ulimit(self):
        for kind, flags in ((resource.RLIMIT_AS, []), (resource.RLIMIT_DATA, ["--cache-memory", "8GiB"])):
            # The server itself takes some 100 MiB, and a template a stack of 256.
            with started(*flags, stderr=subprocess.DEVNULL) as (process, _):
                limit = status_bytes(process, "VmData") + 300 * MIB
            limited = {"stderr": subprocess.DEVNULL, "preexec_fn": lambda: resource.setrlimit(kind, (limit, limit))}  # noqa: B023
            with started(*flags, **limited) as (process, server):
                held = []
                while len(held) < 8 or held[-1] > held[-8]:
                    body = {"messages": [user(code(8, f"v{len(held)}"))], "max_tokens": 1}
                    server.post(CHAT, body)
                    held.append(server.metrics()["cache_bytes"])
                self.assertGreater(counts(CHAT, server.post(CHAT, body))[1], 0)

    def test_a_request_that_finds_no_memory_gets_a_5xx_and_the_next_is_answered(self):
        cases = [(CHAT, False), (MESSAGES, False), (RESPONSES, True), ("/v1/messages/count_tokens", False)]
        for path, is_warm in cases:
            body = BODIES.get(path, BODIES[MESSAGES])
            with serve() as server:
                server.post(*((path, body) if is_warm else (COMPLETIONS, BODIES[COMPLETIONS])))
                short = status_bytes(server.process, "VmSize") + 100 * MIB
                before = resource.prlimit(server.process.pid, resource.RLIMIT_AS, (short, resource.RLIM_INFINITY))
                status, document = server.exchange(path, body)
                self.assertEqual(status // 100, 5, document)
                self.assertIn("memory", json.dumps(document))
                resource.prlimit(server.process.pid, resource.RLIMIT_AS, before)
                server.post(path, body)


class Log(TestCase):
    def test_lines_that_nobody_reads_are_dropped_and_counted(self):
        def small_pipe():
            ours, theirs = os.pipe()
            fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, 4096)
            return ours, theirs

        def sockets():
            return [end.detach() for end in socket.socketpair()]

        for ends in (os.pipe, small_pipe, sockets, os.openpty):
            ours, theirs = ends()
            with started(stderr=theirs) as (_, server), os.fdopen(ours, "rb", buffering=0) as log:
                os.close(theirs)
                for index in range(2000):
                    self.assertEqual(server.exchange(CHAT, {f"field_{index}": 1})[0], 400)
                server.post(CHAT, BODIES[CHAT])
                text = b""
                while b"lines were dropped" not in text:
                    text += log.read(MIB)
                    server.exchange(CHAT, {})
