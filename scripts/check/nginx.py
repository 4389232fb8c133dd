"""Run the nginx recipe of docs/serve.md in front of two servers on the tiny pair. Needs nginx on the PATH.

It fails unless each conversation stays on one server and is cached there, both servers get some conversations and
some of one agent's sub-agents, events are not held back, a client's leaving reaches the server, and the other server
takes over from one that has ended.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from scripts.harness.recipes import recipe
from scripts.harness.server import JSON, TINY_ON_CPU, Endpoint, Server, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SESSION_HEADERS = ["x-session-affinity", "session-id", "x-claude-code-session-id", "x-openwebui-chat-id"]


def configuration(folder: str, port: int, servers: list[Server]) -> str:
    site = recipe("Several cards or machines").replace("127.0.0.1:8080", f"127.0.0.1:{port}")
    for listed, server in zip((8081, 8082), servers, strict=True):
        site = site.replace(f"127.0.0.1:{listed}", f"127.0.0.1:{server.port}")
    paths = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths} {site} }}"


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def turn(front: Endpoint, conversation: int, lines: int) -> int:
    """Returns how many tokens were cached."""
    prompt = "".join(f"c{conversation}_{line} = load({line})\n" for line in range(lines))
    headers = JSON | {SESSION_HEADERS[conversation % len(SESSION_HEADERS)]: f"conversation-{conversation}"}
    usage = front.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 2}, headers)["usage"]
    return int(usage["prompt_tokens_details"]["cached_tokens"])


def findings(front: Endpoint, servers: list[Server]) -> dict[str, bool]:
    def total(metric: str) -> float:
        return sum(server.metrics()[metric] for server in servers)

    conversations = range(12)
    cached = [[turn(front, conversation, lines) for conversation in conversations] for lines in (30, 32, 34)]
    shares = [server.log().count(f"{COMPLETIONS} 200") for server in servers]
    for agent in range(16):
        headers = JSON | {"x-claude-code-session-id": "one", "x-claude-code-agent-id": f"agent-{agent}"}
        front.post(CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, headers)
    sub_agents = [server.log().count(f"{CHAT} 200") for server in servers]
    with front.send(COMPLETIONS, {"prompt": "import", "ignore_eos": True, "n": 128, "stream": True}) as endless:
        is_streamed = endless.readline().startswith(b"data: ") and total("requests_running") == 1
    wait_until(lambda: total("requests_running") == 0)
    has_left = any("client left" in server.log() for server in servers)
    is_checked = front.exchange("/health", headers={"Host": "evil.example"})[0] == 403
    takes_large = front.exchange(COMPLETIONS, b'{"prompt": "a", "max_tokens": 1}'.ljust(8 << 20))[0] == 200
    servers[0].process.terminate()
    servers[0].process.wait()
    for conversation in conversations:
        turn(front, conversation, 1)
    return {
        "every later turn was cached": not any(cached[0]) and all(cached[1] + cached[2]),
        f"the servers took {shares} requests": all(shares),
        f"they took {sub_agents} of one agent's sub-agents": all(sub_agents),
        "events came while the request ran": is_streamed,
        "a client's leaving reached the server": has_left,
        "a foreign host name was refused": is_checked,
        "a body of 8 MiB passed": takes_large,
        "the second server took over": servers[1].log().count(f"{COMPLETIONS} 200") >= shares[1] + len(conversations),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(binary, [*TINY_ON_CPU, "--ctx", "2048"])) for _ in range(2)]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        Path(folder, "nginx.conf").write_text(configuration(folder, port, servers))
        nginx = stack.enter_context(subprocess.Popen(["nginx", "-p", folder, "-e", "log", "-c", "nginx.conf"]))
        stack.callback(nginx.terminate)
        wait_until(lambda: nginx.poll() is not None or is_listening(port))
        found = findings(Endpoint(port), servers)
    print(*(f"{what}: {'ok' if ok else 'FAILED'}" for what, ok in found.items()), sep="\n")
    sys.exit(0 if all(found.values()) else "the recipe failed")


if __name__ == "__main__":
    main()
