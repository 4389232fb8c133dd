"""The server under test, and what the tests say to it."""

import json
import os
import subprocess
from pathlib import Path

from scripts.harness.server import TINY_ON_CPU, Server

BINARY = os.environ.get("DRAFTREE_TEST_BINARY", "target/debug/draftree")
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
# The smallest request to each endpoint.
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 2},
    RESPONSES: {"input": "Hello", "max_output_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
}
# It runs until its client leaves.
ENDLESS = {"prompt": "import", "ignore_eos": True, "n": 128}

EDIT = {
    "name": "edit",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string"}, "line": {"type": "integer"}},
        "required": ["text"],
    },
}
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"all": {"type": "boolean"}}}}


def template(syntax):
    return Path(__file__).parent / "templates" / f"{syntax}.jinja"


def serve(*flags, replies=(), syntax="xml", **options):
    return Server(
        BINARY, [*TINY_ON_CPU, "--ctx", "2048", "--chat-template", template(syntax), *flags], replies, **options
    )


def run(*flags):
    """The document of `draftree run`, decoding plainly from a cold start."""
    command = [BINARY, "run", *TINY_ON_CPU, "--budget", "0", "--json", "-q", *flags]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def code(lines, name="value"):
    """Some ten tokens a line."""
    return "".join(f"{name}_{index} = compute({index})\n" for index in range(lines))
