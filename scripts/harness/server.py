"""Starts `draftree serve` on a free port of loopback, and talks to it with the standard library."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from scripts.harness.runs import FIXTURES, Document

TINY_PAIR = ["-m", str(FIXTURES / "target-q4_k_m.gguf"), "-d", str(FIXTURES / "dflash-q8_0.gguf")]
TINY_ON_CPU = [*TINY_PAIR, "--device", "cpu", "--threads", "1", "--budget", "7"]
JSON = {"Content-Type": "application/json"}
# Only a server that hangs takes this long.
PATIENCE_SECONDS = 600


class Endpoint:
    """A port on loopback that speaks the server's protocols."""

    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path: str, body: object = None, headers: Mapping[str, str] = JSON) -> http.client.HTTPResponse:
        """Posts bytes or a document, or with no body gets. Closing the response closes its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, {"Connection": "close", **headers})
        return connection.getresponse()

    def exchange(self, path: str, body: object = None, headers: Mapping[str, str] = JSON) -> tuple[int, Document]:
        with self.send(path, body, headers) as response:
            return response.status, json.load(response)

    def post(self, path: str, body: Document, headers: Mapping[str, str] = JSON) -> Document:
        status, document = self.exchange(path, body, headers)
        if status != 200:
            raise RuntimeError(f"{path} gave {status}: {document}")
        return document

    def stream(self, path: str, body: Document, headers: Mapping[str, str] = JSON) -> Iterator[Document]:
        with self.send(path, body | {"stream": True}, headers) as response:
            if response.status != 200:
                raise RuntimeError(f"{path} gave {response.status}: {response.read()!r}")
            yield from events(response)

    def post_unread(self, path: str, body: Document) -> socket.socket:
        """Sends a request from a socket with the smallest buffer, and reads nothing."""
        client, data = socket.socket(), json.dumps(body).encode()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        client.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return client

    def metrics(self) -> dict[str, float]:
        with self.send("/metrics") as response:
            samples = [line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#"]
        return {name.removeprefix("draftree_"): float(value) for name, value in samples}


class Server(Endpoint):
    """The process. With `replies`, its requests are made to say those in turn."""

    def __init__(
        self,
        binary: str | Path,
        flags: Sequence[str | Path],
        replies: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="draftree-serve-")
        self.log_file, replies_file = Path(self.folder.name, "log"), Path(self.folder.name, "replies.json")
        replies_file.write_text(json.dumps(replies))
        command = [binary, "serve", "--port", "0", *flags, *(["--replies", str(replies_file)] if replies else [])]
        variables = {name: value for name, value in os.environ.items() if name != "DRAFTREE_API_KEY"}
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env={**variables, **(environment or {})}
            )
        assert self.process.stdout
        with self.process.stdout as output:
            line = output.readline()
        if not line.startswith("listening on http://"):
            raise RuntimeError(f"the server exited with {self.process.wait()}: {self.log()}")
        super().__init__(int(line.rsplit(":", 1)[1]))

    def log(self) -> str:
        return self.log_file.read_text()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        log = self.log()
        self.folder.cleanup()
        if "panicked at" in log:
            raise RuntimeError(f"the server panicked:\n{log}")


def events(response: http.client.HTTPResponse) -> Iterator[Document]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server never got there")
        time.sleep(0.01)
