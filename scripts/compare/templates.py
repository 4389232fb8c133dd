"""Compares draftree's prompts with those that transformers renders, for any chat templates.

Each conversation of tests/fixtures/chat/conversations.json goes through `draftree run --dry-run`, and the tokens are
turned back into text. draftree differs on purpose where a template would lose a message: see docs/chat.md.
Needs `pip install gguf transformers jinja2`.
"""

import argparse
import copy
import difflib
import hashlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import gguf
from transformers.utils.chat_template_utils import render_jinja_template

from scripts.harness.runs import FIXTURES

MODEL = FIXTURES / "target-q4_k_m.gguf"


def conversations() -> dict[str, dict[str, Any]]:
    listed = json.loads((FIXTURES / "chat" / "conversations.json").read_text())
    return {
        name: case | {"tools": listed["tools"] if case.get("tools") else None}
        for name, case in listed["conversations"].items()
    }


class Vocabulary:
    def __init__(self) -> None:
        fields = gguf.GGUFReader(MODEL).fields
        self.tokens: list[str] = fields["tokenizer.ggml.tokens"].contents()
        ids = {role: fields.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
        self.roles = {f"{role}_token": self.tokens[id.contents()] if id else "" for role, id in ids.items()}
        visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
        hidden = [byte for byte in range(256) if byte not in visible]
        self.bytes = {chr(byte): byte for byte in visible} | {chr(256 + at): byte for at, byte in enumerate(hidden)}

    def text(self, ids: list[int]) -> str:
        return bytes(self.bytes[letter] for id in ids for letter in self.tokens[id]).decode()


def by_transformers(template: Path, case: dict[str, Any], vocabulary: Vocabulary) -> str:
    messages = copy.deepcopy(case["messages"])
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    variables = vocabulary.roles | {"enable_thinking": case.get("enable_thinking", False)}
    variables |= case.get("chat_template_kwargs", {})
    prompts, _ = render_jinja_template(
        [messages], tools=case["tools"], chat_template=template.read_text(), add_generation_prompt=True, **variables
    )
    return str(prompts[0])


def by_draftree(binary: str, template: Path, case: dict[str, Any], vocabulary: Vocabulary) -> str:
    command = [binary, "run", "-m", str(MODEL), "-d", "none", "--device", "cpu", "--dry-run", "--json"]
    command += ["--chat-template", str(template), "--messages", "-"]
    document = json.loads(subprocess.run(command, input=json.dumps(case).encode(), capture_output=True).stdout)
    return str(document.get("error") or vocabulary.text(document["prompt_tokens"]))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+", type=Path)
    parser.add_argument("--binary", default="draftree")
    parser.add_argument("--only", help="the conversations to try, with commas between them")
    parser.add_argument("--record", action="store_true", help="write tests/fixtures/chat/rendered.json instead")
    arguments = parser.parse_args()
    vocabulary = Vocabulary()
    cases = {name: case for name, case in conversations().items() if name in (arguments.only or name).split(",")}

    if arguments.record:
        # Only digests are kept, because most templates are other people's work.
        digests = {
            template.name: {
                name: digest(by_transformers(template, case, vocabulary).encode()) for name, case in cases.items()
            }
            for template in arguments.templates
        }
        (FIXTURES / "chat" / "rendered.json").write_text(json.dumps(digests, indent=1) + "\n")
        return 0

    equal = different = 0
    for template in arguments.templates:
        for name, case in cases.items():
            try:
                expected = by_transformers(template, case, vocabulary)
            except Exception as error:
                print(f"{template.name}, {name}: skipped, since transformers fails: {error}")
                continue
            ours = by_draftree(arguments.binary, template, case, vocabulary)
            if ours == expected:
                equal += 1
                continue
            different += 1
            lines = difflib.unified_diff(expected.split("\n"), ours.split("\n"), "transformers", "draftree", n=0)
            print(f"{template.name}, {name}: differs", *(f"  {line!r}" for line in lines), sep="\n")
    print(f"{equal} prompts are equal, and {different} differ")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
