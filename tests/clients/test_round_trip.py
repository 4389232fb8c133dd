"""Random calls, written by each of Qwen's templates in Jinja2, are read back as the same calls.

DRAFTREE_TEST_ROUNDS sets how many answers each template writes.
"""

import json
import os
from pathlib import Path
from random import Random
from unittest import TestCase, skipUnless

import jinja2
import jsonschema

from scripts.harness.server import TINY_ON_CPU, Server

from .harness import BINARY, CHAT, HELLO

TEMPLATES = os.environ.get("DRAFTREE_TEST_TEMPLATES")
ROUNDS = int(os.environ.get("DRAFTREE_TEST_ROUNDS", "8"))
# The tags that could end a value have a word after them. docs/tools.md lists the strings that Qwen's tags cannot carry.
PIECES = [
    *["\n", "\n\n", " ", "\t", "\r\n", "a", "é长🙂", '"', "'", "\\", "\\d", "`", "\n```\n", "<", ">", "{", "]"],
    *["null", "None", "True", "12", "-0.5", '{"a": 1}', "[1]", "['a']", "<think>", "\n</think>\n"],
    *["<tool_call>", "</tool_call> x", "</parameter> x", "\n</parameter>\nx", "\n</function>\nx", "<function=f0> x"],
    *["x<parameter=p1>", "\n<parameter=other>\n", "</param> x", "</div>"],
]
# Where a text is valid as a string and as something else, it is read as the other.
CONSTANTS = {"None": "null", "True": "true", "False": "false"}
QUOTINGS = ["```\n{}\n```", "~~~xml\n{}\n~~~", "See `{}`.", "````\n```\n{}\n```\n````", "<code>{}</code>"]


class Writer:
    """Makes up schemas with values for them, and has a template write calls."""

    def __init__(self, path, seed):
        environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        # transformers adds this block, which only marks the assistant's text.
        source = path.read_text().replace("endgeneration", "endif").replace("%- generation", "%- if true")
        self.template, self.random = environment.from_string(source), Random(seed)
        self.has_tags = "<function=" in source

    def written(self, calls):
        tool_calls = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in calls]
        text = self.template.render(messages=[*HELLO, {"role": "assistant", "content": "", "tool_calls": tool_calls}])
        return text[text.index("<tool_call>") : text.rindex("<|im_end|>")]

    def text(self, depth):
        pieces = self.random.choices(PIECES, k=self.random.choice([0, 1, 1, 2, 5]))
        if depth < 2 and self.random.random() < 0.2:
            pieces.insert(self.random.randint(0, len(pieces)), self.written([self.call("f0", depth + 1)[1]]))
        return "".join(pieces)

    def typed(self, depth):
        """A schema, and a value that follows it."""
        pick = self.random.choice
        kind = pick(
            ["string"] * 4
            + ["integer", "number", "boolean", "null"]
            + ["enum", "union", "array", "object"] * (depth < 2)
        )
        if kind in ("enum", "union", "array", "object"):
            schemas, values = zip(*(self.typed(depth + 1) for _ in range(self.random.randint(1, 3))), strict=True)
            names = [self.text(2) + str(at) for at in range(len(values))]
            return {
                "enum": ({"enum": values}, pick(values)),
                "union": (
                    pick([{"anyOf": schemas}, {"anyOf": [{"type": ["string", "null"]}, *schemas]}]),
                    pick(values),
                ),
                "array": ({"type": "array", "items": {"anyOf": schemas}}, list(values)),
                "object": ({"type": "object"}, dict(zip(names, values, strict=True))),
            }[kind]
        others = {"integer": [0, -7, 2**70], "number": [0.5, -1e-7, 3], "boolean": [True, False], "null": [None]}
        return {"type": kind}, self.text(depth) if kind == "string" else pick(others[kind])

    def call(self, name, depth=0):
        """A tool, and a call of it."""
        count, members = self.random.randint(0, 4), {}
        while len(members) < count:
            schema, value = json.loads(json.dumps(self.typed(depth)))
            if not (self.has_tags and is_ambiguous(schema, value)):
                members[f"p{len(members)}"] = schema, value
        schemas = {key: schema for key, (schema, _) in members.items()}
        if self.random.random() < 0.3:
            parameters = {"properties": {key: {"$ref": f"#/$defs/{key}"} for key in members}, "$defs": schemas}
        else:
            parameters = {"type": "object", "properties": schemas}
        arguments = {key: members[key][1] for key in self.random.sample(list(members), count)}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}, (name, arguments)


def is_ambiguous(schema, value):
    try:
        other = json.loads(CONSTANTS.get(value, value))
    except (TypeError, ValueError):
        return False
    return not isinstance(other, str) and jsonschema.Draft202012Validator(schema).is_valid(other)


def read_whole(server, body):
    message = server.post(CHAT, body)["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["content"] or "", [(call["name"], json.loads(call["arguments"])) for call in calls]


def read_streamed(server, body):
    text, calls = "", []
    for chunk in server.stream(CHAT, body):
        delta = chunk["choices"][0]["delta"]
        text += delta.get("content") or ""
        for piece in (call["function"] for call in delta.get("tool_calls", [])):
            calls += [[piece["name"], ""]] if "name" in piece else []
            calls[-1][1] += piece["arguments"]
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


@skipUnless(TEMPLATES, "SKIPPED: DRAFTREE_TEST_TEMPLATES names no folder")
class RoundTrip(TestCase):
    def test_what_a_template_writes_is_read_back_and_what_is_quoted_is_not(self):
        paths = sorted(Path(TEMPLATES).glob("*.jinja"))
        self.assertTrue(paths)
        for seed, path in enumerate(paths):
            writer, cases = Writer(path, seed), []
            for _ in range(ROUNDS):
                tools, calls = zip(*(writer.call(f"f{at}") for at in range(writer.random.randint(1, 3))), strict=True)
                example = writer.written([("f0", {"p0": "rm -r a\n\nb"})])
                quoted = writer.random.choice(QUOTINGS).format(example)
                cases.append((tools, f"{quoted}\n\n{writer.written(calls)}", (quoted, list(calls))))
            # Lookup finds the repeated tags, so its steps have all lengths.
            for read, budget in ((read_whole, "0"), (read_streamed, "15")):
                flags = [*TINY_ON_CPU, "-d", "ngram", "--budget", budget, "--ctx", "8192", "--chat-template", path]
                with Server(BINARY, flags, [said for _, said, _ in cases]) as server:
                    for tools, said, expected in cases:
                        found = read(server, {"messages": HELLO, "tools": tools, "reasoning_effort": "none"})
                        # As text, so that 1 is not taken for true.
                        self.assertEqual(json.dumps(found), json.dumps(expected), (path.name, said))
