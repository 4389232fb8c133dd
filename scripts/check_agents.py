#!/usr/bin/env python3
"""Have the real opencode and Codex read a file, edit it and finish, through `draftree serve` on the tiny pair.

usage: check_agents.py DRAFTREE TEMPLATE [--opencode PROGRAM] [--codex PROGRAM]

TEMPLATE is Qwen3.6's chat template. The programs come from the npm packages opencode-ai and @openai/codex, and get
the settings of docs/serve.md. The model's words are scripted with --replies. Everything runs in a new network namespace
that has only loopback (it needs `unshare` and `ip`), in an empty home, with updates and telemetry off.

A relay passes requests on unchanged, but puts a title request after the first one: the agent's own, if it sends one.
Each later request must find all but 512 tokens of the one before in the cache.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from serving.recipes import recipe
from serving.server import PATIENCE_SECONDS, TINY_ON_CPU, Server

# The recipes name this port, which is always free in a new namespace.
RELAY_PORT = 8080
MAX_REREAD = 512
BEFORE, AFTER = 'def greet():\n    return "helo"\n', 'def greet():\n    return "hello"\n'
TASK, LAST_WORDS, TITLE = "Fix the typo in greet.py.", "The typo is fixed.", "</think>\n\nFixing a typo"


@dataclass
class Agent:
    command: list[str]
    environment: dict[str, str]
    # The model's calls: one that reads, and one that edits.
    calls: list[str]
    asks_for_title: bool


def call(name: str, **values: object) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"I will use {name}.\n</think>\n\n<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def opencode(program: str, home: Path, file: Path) -> Agent:
    settings = json.loads(recipe("opencode")) | {"autoupdate": False, "share": "disabled", "permission": "allow"}
    (home / "opencode.json").write_text(json.dumps(settings))
    unwanted = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE"]
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in unwanted} | {"OPENCODE_CONFIG": f"{home}/opencode.json"}
    calls = [
        call("read", filePath=file, limit=20),
        call("edit", filePath=file, oldString='    return "helo"', newString='    return "hello"'),
    ]
    return Agent([program, "run", TASK], environment, calls, asks_for_title=True)


def codex(program: str, home: Path, file: Path) -> Agent:
    quiet = ["check_for_update_on_startup=false", "analytics.enabled=false", "feedback.enabled=false"]
    quiet += ['approval_policy="never"']
    (home / "config.toml").write_text(recipe("Codex"))
    command = [program, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    patch = f'*** Begin Patch\n*** Update File: {file.name}\n@@\n-    return "helo"\n+    return "hello"\n*** End Patch'
    calls = [
        call("exec_command", cmd=f"cat {file.name}"),
        call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND"),
    ]
    command += [word for setting in quiet for word in ("-c", setting)]
    return Agent([*command, TASK], {"CODEX_HOME": str(home)}, calls, asks_for_title=False)


def relay(server: Server, agent: Agent, seen: list[str]) -> ThreadingHTTPServer:
    first_done, title_done = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            is_title = not json.loads(body).get("tools")
            if is_title or seen:
                (first_done if is_title else title_done).wait()
            if not is_title:
                seen.append(body.decode())
            with server.send(self.path, body, {**self.headers, "Connection": "close"}) as response:
                self.send_response(response.status)
                self.send_header("Content-Type", response.headers["Content-Type"])
                self.end_headers()
                self.wfile.writelines(response)
            if not agent.asks_for_title and not title_done.is_set():
                server.post("/v1/responses", {"input": f"Give this a title: {TASK}"})
                title_done.set()
            (title_done if is_title else first_done).set()

        def log_message(self, *_: object) -> None:
            pass

    listener = ThreadingHTTPServer(("127.0.0.1", RELAY_PORT), Handler)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    return listener


def check(binary: Path, template: Path, program: str, configure: Callable[[str, Path, Path], Agent]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        home, file = Path(folder, "home"), Path(folder, "project", "greet.py")
        home.mkdir()
        file.parent.mkdir()
        file.write_text(BEFORE)
        agent, seen = configure(program, home, file), list[str]()
        replies = [agent.calls[0], TITLE, agent.calls[1], f"That is all.\n</think>\n\n{LAST_WORDS}"]
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1", **agent.environment}
        with Server(binary, [*TINY_ON_CPU, "--chat-template", template], replies) as server:
            with relay(server, agent, seen) as listener:
                ended = subprocess.run(
                    agent.command,
                    cwd=file.parent,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    text=True,
                    timeout=2 * PATIENCE_SECONDS,
                )
                listener.shutdown()
            log = server.log()
        edited = file.read_text() == AFTER
    sizes = [(int(prompt), int(cached)) for prompt, cached in re.findall(r"prompt (\d+) tokens, (\d+) cached", log)]
    loop = sizes[:1] + sizes[2:]
    reread = [before - cached for (before, _), (_, cached) in zip(loop, loop[1:], strict=False)]
    findings = {
        "read the file": len(seen) > 1 and "helo" not in seen[0] and "helo" in seen[1],
        "sent its reasoning back": len(seen) > 1 and "I will use" in seen[1],
        "edited the file": edited,
        "finished": ended.returncode == 0 and LAST_WORDS in ended.stdout,
        f"read {reread} tokens of the request before again": len(reread) == 2 and max(reread) <= MAX_REREAD,
    }
    print(log, *(f"{configure.__name__} {what}: {'ok' if ok else 'FAILED'}" for what, ok in findings.items()), sep="\n")
    return all(findings.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("template", type=Path)
    parser.add_argument("--opencode", type=os.path.abspath, metavar="PROGRAM")
    parser.add_argument("--codex", type=os.path.abspath, metavar="PROGRAM")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    agents = [
        (program, kind) for program, kind in ((arguments.opencode, opencode), (arguments.codex, codex)) if program
    ]
    if not agents:
        parser.error("give --opencode, --codex or both")
    if not arguments.isolated:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--isolated"])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the network namespace has more than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    passed = [check(arguments.binary, arguments.template, *agent) for agent in agents]
    sys.exit(0 if all(passed) else "an agent failed")


if __name__ == "__main__":
    main()
