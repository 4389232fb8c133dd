"""Have real coding agents read a file, edit it and finish, through `draftree serve` on the tiny pair.

usage: python3 -m scripts.check.agents DRAFTREE TEMPLATE [--opencode PROGRAM] [--codex PROGRAM]
           [--claude PROGRAM] [--aider PROGRAM] [--openai FOLDER]

TEMPLATE is Qwen3.6's chat template. The programs come from the npm packages opencode-ai, @openai/codex and
@anthropic-ai/claude-code, and from PyPI's aider-chat. They get the settings of docs/serve.md. Claude Code and aider are
also shown an image, and get a further turn after it. FOLDER is the npm package openai, which must stream an answer with
reasoning through both of its protocols.

The model's words are scripted with --replies. Everything runs in a new network namespace that has only loopback (it
needs `unshare` and `ip`), in an empty home, with updates and telemetry off.

A relay passes requests on unchanged, but puts a title request after the first one: the agent's own, if it sends one.
Each later request of a tool loop must find all but 512 tokens of the one before in the cache.
"""

import argparse
import base64
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from scripts.harness.recipes import recipe, recipes
from scripts.harness.server import PATIENCE_SECONDS, TINY_ON_CPU, Server

# The recipes name this port, which is always free in a new namespace.
RELAY_PORT = 8080
MAX_REREAD = 512
BEFORE, AFTER = 'def greet():\n    return "helo"\n', 'def greet():\n    return "hello"\n'
TASK, LAST_WORDS, TITLE = "Fix the typo in greet.py.", "The typo is fixed.", "</think>\n\nFixing a typo"
FOLLOW_UP, FAREWELL = "Is that all?", "Nothing is left."
# A PNG of one pixel.
PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
STREAMS = """
const client = new (require(process.argv[1]).OpenAI)({ baseURL: process.argv[2], apiKey: "none", maxRetries: 0 });
(async () => {
    const chat = client.chat.completions.stream({ model: "local", messages: [{ role: "user", content: "Hi" }] });
    let thought = "";
    for await (const chunk of chat) thought += chunk.choices[0]?.delta.reasoning_content ?? "";
    const stream = client.responses.stream({ model: "local", input: "Hi" });
    let streamed = "";
    for await (const event of stream) streamed += event.type === "response.reasoning_text.delta" ? event.delta : "";
    const texts = (await stream.finalResponse()).output.map((item) => item.content[0].text);
    console.log(JSON.stringify([thought, await chat.finalContent(), streamed, ...texts]));
})();
"""


@dataclass
class Agent:
    # Each command is one turn, with its standard input.
    turns: list[tuple[list[str], str]]
    environment: dict[str, str]
    # What the model says before its last words.
    steps: list[str]
    asks_for_title: bool = False
    is_shown_a_picture: bool = False
    # Further things to find out from the requests that the agent sent.
    checks: dict[str, Callable[[list[str]], bool]] = field(default_factory=dict)


def reasoned(text: str, thought: str = "That is all.") -> str:
    return f"{thought}\n</think>\n\n{text}"


def call(name: str, **values: object) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return reasoned(f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>", f"I will use {name}.")


TOOL_LOOP: dict[str, Callable[[list[str]], bool]] = {
    "read the file": lambda seen: "helo" not in seen[0] and any("helo" in request for request in seen[1:3]),
    "sent its reasoning back": lambda seen: "I will use" in seen[1],
}


def opencode(program: str, home: Path, file: Path) -> Agent:
    settings = json.loads(recipe("opencode")) | {"autoupdate": False, "share": "disabled", "permission": "allow"}
    (home / "opencode.json").write_text(json.dumps(settings))
    unwanted = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE"]
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in unwanted} | {"OPENCODE_CONFIG": f"{home}/opencode.json"}
    calls = [
        call("read", filePath=file, limit=20),
        call("edit", filePath=file, oldString='    return "helo"', newString='    return "hello"'),
    ]
    return Agent([([program, "run", TASK], "")], environment, calls, asks_for_title=True, checks=TOOL_LOOP)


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
    return Agent([([*command, TASK], "")], {"CODEX_HOME": str(home)}, calls, checks=TOOL_LOOP)


def claude(program: str, _home: Path, file: Path) -> Agent:
    words = shlex.split(recipe("Claude Code").replace("\\\n", ""))
    name = words.index("claude")
    environment = dict(word.split("=", 1) for word in words[:name]) | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    command = [program, *words[name + 1 :], "--print", "--permission-mode", "acceptEdits"]
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}
    pasted = {"type": "user", "message": {"role": "user", "content": [picture, {"type": "text", "text": TASK}]}}
    first = [*command, "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    calls = [
        call("ToolSearch", query="select:NotebookEdit", max_results=1),
        call("Read", file_path=file),
        call("Edit", file_path=file, old_string='"helo"', new_string='"hello"'),
    ]
    checks = TOOL_LOOP | {"loaded a deferred tool": lambda seen: '"tool_reference"' in seen[1]}
    turns = [(first, json.dumps(pasted) + "\n"), ([*command, "--continue", FOLLOW_UP], "")]
    return Agent(turns, environment, calls, is_shown_a_picture=True, checks=checks)


def aider(program: str, home: Path, file: Path) -> Agent:
    command, settings, metadata = recipes("aider")
    (home / ".aider.model.settings.yml").write_text(settings)
    # aider sends a picture only to a model that it believes can see.
    models = {name: about | {"supports_vision": True} for name, about in json.loads(metadata).items()}
    (home / ".aider.model.metadata.json").write_text(json.dumps(models))
    file.with_name("shot.png").write_bytes(base64.b64decode(PICTURE))
    quiet = ["--no-check-update", "--no-analytics", "--no-show-release-notes", "--no-git", "--no-auto-lint"]
    plain = ["--no-pretty", "--no-fancy-input", "--yes-always"]
    edit = (
        f'{file.name}\n```python\n<<<<<<< SEARCH\n    return "helo"\n=======\n    return "hello"\n>>>>>>> REPLACE\n```'
    )
    turn = [program, *shlex.split(command)[1:], *quiet, *plain, file.name, "shot.png"], f"{TASK}\n{FOLLOW_UP}\n"
    checks: dict[str, Callable[[list[str]], bool]] = {
        "read the file": lambda seen: "helo" in seen[0],
        "left the temperature to the model": lambda seen: "temperature" not in json.loads(seen[0]),
    }
    steps = [reasoned(f"{LAST_WORDS}\n\n{edit}")]
    return Agent([turn], {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}, steps, is_shown_a_picture=True, checks=checks)


def relay(server: Server, agent: Agent, seen: list[str]) -> ThreadingHTTPServer:
    first_done, title_done = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if "count_tokens" in self.path:
                return self.pass_on(body)
            is_title = agent.asks_for_title and not json.loads(body).get("tools")
            if is_title or seen:
                (first_done if is_title else title_done).wait()
            if not is_title:
                seen.append(body.decode())
            self.pass_on(body)
            if not agent.asks_for_title and not title_done.is_set():
                server.post("/v1/responses", {"input": f"Give this a title: {TASK}"})
                title_done.set()
            (title_done if is_title else first_done).set()

        def pass_on(self, body: bytes) -> None:
            with server.send(self.path, body, {**self.headers, "Connection": "close"}) as response:
                self.send_response(response.status)
                self.send_header("Content-Type", response.headers["Content-Type"])
                self.end_headers()
                self.wfile.writelines(response)

        def log_message(self, *_: object) -> None:
            pass

    listener = ThreadingHTTPServer(("127.0.0.1", RELAY_PORT), Handler)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    return listener


def run(command: list[str], text: str, folder: Path, environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        cwd=folder,
        env=environment,
        input=text,
        stdout=subprocess.PIPE,
        text=True,
        timeout=2 * PATIENCE_SECONDS,
    )


def check(binary: Path, template: Path, program: str, configure: Callable[[str, Path, Path], Agent]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        home, file = Path(folder, "home"), Path(folder, "project", "greet.py")
        home.mkdir()
        file.parent.mkdir()
        file.write_text(BEFORE)
        agent, seen = configure(program, home, file), list[str]()
        (first, *later), is_loop = agent.steps, len(agent.steps) > 1
        replies = [first, TITLE, *later, *[reasoned(LAST_WORDS)] * is_loop, reasoned(FAREWELL)]
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1", **agent.environment}
        with Server(binary, [*TINY_ON_CPU, "--chat-template", template], replies) as server:
            with relay(server, agent, seen) as listener:
                ended = [run(command, text, file.parent, environment) for command, text in agent.turns]
                listener.shutdown()
            log = server.log()
        edited = file.read_text() == AFTER
    statuses, printed = re.findall(r"^/v1/\S+ (\d+)", log, re.MULTILINE), "".join(turn.stdout for turn in ended)
    findings = {what: len(seen) > 1 and holds(seen) for what, holds in agent.checks.items()} | {
        "edited the file": edited,
        "was never refused": set(statuses) == {"200"},
        "finished": not any(turn.returncode for turn in ended) and LAST_WORDS in printed,
    }
    if agent.is_shown_a_picture:
        has_picture = [PICTURE[:10] in request for request in seen]
        findings["went on after a picture"] = len(seen) > 1 and all(has_picture) and FAREWELL in printed
    if is_loop:
        sizes = [(int(total), int(cached)) for total, cached in re.findall(r"prompt (\d+) tokens, (\d+) cached", log)]
        loop = sizes[:1] + sizes[2 : 2 + len(agent.steps)]
        reread = [before - cached for (before, _), (_, cached) in zip(loop, loop[1:], strict=False)]
        is_cached = len(reread) == len(agent.steps) and max(reread) <= MAX_REREAD
        findings[f"read {reread} tokens of the request before again"] = is_cached
    return report(configure.__name__, findings, log if all(findings.values()) else log + printed)


def check_streams(binary: Path, template: Path, package: str) -> bool:
    with Server(binary, [*TINY_ON_CPU, "--chat-template", template], [reasoned("Hello.", "A greeting.")]) as server:
        ended = run(["node", "-e", STREAMS, package, f"{server.url}/v1"], "", Path.cwd(), {"PATH": os.environ["PATH"]})
        log = server.log()
    expected = ["A greeting.", "Hello.", "A greeting.", "A greeting.", "Hello."]
    is_right = ended.returncode == 0 and json.loads(ended.stdout) == expected
    return report("openai", {"streamed reasoning and text through both protocols": is_right}, log)


def report(name: str, findings: dict[str, bool], log: str) -> bool:
    print(log, *(f"{name} {what}: {'ok' if ok else 'FAILED'}" for what, ok in findings.items()), sep="\n")
    return all(findings.values())


def main() -> None:
    kinds = [opencode, codex, claude, aider]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("template", type=Path)
    for kind in kinds:
        parser.add_argument(f"--{kind.__name__}", type=os.path.abspath, metavar="PROGRAM")
    parser.add_argument("--openai", type=os.path.abspath, metavar="FOLDER")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    agents = [(program, kind) for kind in kinds if (program := getattr(arguments, kind.__name__))]
    if not agents and not arguments.openai:
        parser.error("name at least one client")
    if not arguments.isolated:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv, "--isolated"])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the network namespace has more than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    passed = [check(arguments.binary, arguments.template, *agent) for agent in agents]
    if arguments.openai:
        passed.append(check_streams(arguments.binary, arguments.template, arguments.openai))
    sys.exit(0 if all(passed) else "a client failed")


if __name__ == "__main__":
    main()
