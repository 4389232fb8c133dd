"""What grammars enforce and refuse. A forced reply overrides their masks, so these tests sample."""

import json
import subprocess
import tempfile
from pathlib import Path
from unittest import TestCase

import jsonschema

from scripts.harness.server import TINY_ON_CPU
from scripts.harness.strict_tools import COLOUR, DIGIT, FLAG, SCHEMAS, array, record, sampled_call, sampled_calls, text

from .harness import BINARY, CHAT, HELLO, serve, template
from .protocols import each_way

ASK = {"messages": HELLO, "reasoning_effort": "none", "temperature": 1, "seed": 1, "max_tokens": 200}
READ = record("offset limit", offset=DIGIT, limit=DIGIT, path=COLOUR)
UNIQUE = record(a={"type": "array", "uniqueItems": True})


def function(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def as_answer(schema):
    return ASK | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def as_tool(schema, strict=True):
    return ASK | {"tools": [function("f", schema, strict)], "tool_choice": function("f", schema)}


def begun(request, content):
    return request | {"messages": [*HELLO, {"role": "assistant", "content": content}], "continue_final_message": True}


def arguments(answer):
    return [json.loads(call["function"]["arguments"]) for call in answer["choices"][0]["message"].get("tool_calls", [])]


def run_outcome(*flags):
    command = [BINARY, "run", *TINY_ON_CPU, "-n", "8", *flags]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


class Strict(TestCase):
    def test_calls_of_strict_tools_are_valid(self):
        for seed, syntax in enumerate(("xml", "json")):
            with serve("-d", "ngram", syntax=syntax) as server:
                calls = dict(sampled_calls(server, range(seed, seed + 1)))
            self.assertLessEqual(list(calls.values()).count(None), 5, calls)
        for syntax in ("list", "bare"):
            with serve(syntax=syntax) as server:
                self.assertTrue(sampled_call(server, "f", SCHEMAS["root_any_of"], 0))

    def test_answers_under_the_same_schemas_are_valid(self):
        with serve("-d", "ngram") as server:
            choices = [server.post(CHAT, as_answer(schema))["choices"][0] for schema in SCHEMAS.values()]
        whole = [pair for pair in zip(choices, SCHEMAS.values(), strict=True) if pair[0]["finish_reason"] == "stop"]
        self.assertGreater(len(whole), 40)
        for choice, schema in whole:
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)

    def test_what_cannot_be_enforced_is_refused_by_tool_and_keyword(self):
        cases = {
            "uniqueItems": UNIQUE,
            "not": record(a={"not": {"const": "a"}}),
            "oneOf": record(a={"oneOf": [text(), COLOUR]}),
            "pattern": record(a=text(pattern="^(?!a)")),
            "format": record(a=text(format="colour")),
            "if": record(a=FLAG) | {"if": {"required": ["a"]}, "then": False},
            "dependentRequired": READ | {"dependentRequired": {"limit": ["offset"]}},
            "$ref": record(a={"$ref": "other.json"}),
            "required": record(a=text(1, minLength=2)),
            "minLength": record(a=text(minLength="3")),
        }
        for syntax in ("xml", "json"):
            with serve(syntax=syntax) as server:
                for keyword, schema in cases.items():
                    status, answer = server.exchange(
                        CHAT, ASK | {"tools": [function("a", READ), function("odd", schema)]}
                    )
                    self.assertEqual(status, 400, keyword)
                    self.assertRegex(answer["error"]["message"], f'"odd".*"{keyword.replace("$", ".")}"')

    def test_a_loose_tool_neither_fails_a_request_nor_loosens_a_strict_one(self):
        odd = [UNIQUE, {"$ref": "#"}, record(a=text(format="colour")), record(a={"type": "any"})]
        with serve() as server:
            for schema in odd:
                request = ASK | {"tools": [function("odd", schema, False), function("read", READ)], "max_tokens": 80}
                server.post(CHAT, request | {"max_tokens": 2})
                first, *_ = arguments(server.post(CHAT, begun(request, "<tool_call>\n<function=read>")))
                jsonschema.validate(first, READ)
            for way in each_way(server)[2:]:
                tools = [{"name": "odd", "parameters": UNIQUE}]
                with self.assertRaisesRegex(Exception, "400.*odd.*uniqueItems"):
                    way.say("Hello").ask(tools, strict=True)

    def test_run_refuses_a_strict_tool_that_it_cannot_enforce(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "messages.json")
            path.write_text(json.dumps({"messages": HELLO, "tools": [function("odd", UNIQUE)]}))
            outcome = run_outcome("--chat-template", template("xml"), "--messages", path)
        self.assertEqual(outcome.returncode, 2)
        self.assertRegex(outcome.stderr, '"odd".*"uniqueItems"')

    def test_a_quoted_call_is_not_forced_on(self):
        with serve() as server:
            for start in ("```\n<tool_call>\n<function=", "Write `<function=", "The <tool_call>"):
                request = begun(ASK | {"max_tokens": 12}, start)
                strict, loose = (
                    server.post(CHAT, request | {"tools": [function("f", READ)], **more})["choices"]
                    for more in ({}, {"tool_choice": "none"})
                )
                self.assertEqual(strict, loose)


class Order(TestCase):
    def test_parameters_come_in_any_order_and_each_once(self):
        schema = record(offset=DIGIT, limit=DIGIT, range=record(a=FLAG, b=FLAG))
        for syntax in ("xml", "json"):
            with serve(syntax=syntax) as server:
                calls = [sampled_call(server, "read", schema, seed) for seed in range(2, 30, 3)]
            self.assertGreater(len({tuple(call) for call in calls}), 2)
            self.assertEqual(len({tuple(call["range"]) for call in calls}), 2)

    def test_offset_may_follow_limit(self):
        many = record(**{f"p{at}": FLAG for at in range(90)}, offset=DIGIT, limit=DIGIT) | {"required": ["offset"]}
        starts = {
            "xml": "<tool_call>\n<function=f>\n<parameter=limit>\n5\n</parameter>\n<parameter=offset>",
            "json": '<tool_call>\n{"name": "f", "arguments": {"limit": 5, "offset":',
            "list": '<|tool_call|>[{"name": "f", "arguments": {"limit": 5, "offset":',
            "bare": '{"name": "f", "parameters": {"limit": 5, "offset":',
        }
        for syntax, start in starts.items():
            with serve("--ctx", "4096", syntax=syntax) as server:
                (call,) = arguments(server.post(CHAT, begun(as_tool(READ, False), start)))
                self.assertEqual((list(call), call["limit"]), (["limit", "offset", "path"], 5), syntax)
                server.post(CHAT, begun(as_tool(many), start) | {"max_tokens": 2})

    def test_a_schema_goes_on_from_a_begun_answer(self):
        schema = record(colour=COLOUR, sizes=array(DIGIT, 2, 2))
        with serve() as server:
            for words, start in [("", "{"), ("", '{"colour": "gr'), ("```json\n", '{\n  "colour"'), ("Here:", "")]:
                (choice,) = server.post(CHAT, begun(as_answer(schema), words + start))["choices"]
                jsonschema.validate(json.loads(start + choice["message"]["content"]), schema)
            way = each_way(server)[-1].say("Hello").say('{"colour": "red", "sizes": [', "assistant")
            self.assertEqual(len(json.loads("[" + way.ask(schema=schema).text[:-1])), 2)
            self.assertTrue(arguments(server.post(CHAT, begun(as_tool(READ), "I will read it."))))
            status, answer = server.exchange(CHAT, begun(as_answer(schema), '{"colour": "blue'))
        self.assertEqual(status, 400)
        self.assertIn("cannot be continued", answer["error"]["message"])


def chain(length, link):
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return record(a={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {f"d{length}": FLAG}}


def optional(count):
    return {"type": "object", "properties": {f"p{at}": FLAG for at in range(count)}}


def patterned(pattern):
    return record(a={"type": "string", "pattern": pattern})


class Limits(TestCase):
    # Each with the words of its refusal, if it is past a limit.
    CASES = [
        (chain(241, lambda next: record(a=next)), "limit of 128"),
        (chain(126, lambda next: record(a=next)), None),
        (chain(2000, lambda next: next), "limit of 128"),
        (chain(241, array), "limit of 128"),
        (chain(40, lambda next: {"allOf": [next, next]}), "steps"),
        (chain(40, lambda next: {"anyOf": [next, next]}), "alternatives"),
        (optional(6765), "limit of 1024"),
        (optional(507), None),
        (optional(1024), None),
        ({"$ref": "#"}, "leads back to itself"),
        ({"anyOf": [{"$ref": "#"}, record()]}, "leads back to itself"),
        (record(a={"$ref": "#"}), None),
        (record(a=array(FLAG, 0, 10**12)), None),
        (record(a=array(FLAG, 10**12, 10**12)), "minItems"),
        (record(a={"enum": [f"v{at}" for at in range(3000)]}), None),
        (patterned("a?" * 20000), "limit of 2048"),
        (patterned("a?" * 1000), "too slow"),
        (patterned("^((a{999}){999}){999}$"), "limit of 10000"),
        (patterned("(" * 300 + ")" * 300), "pattern"),
    ]

    def test_a_deep_or_large_schema_gets_an_answer_or_a_refusal(self):
        # The prompt leaves the tools out, so that their size does not count against the context.
        with serve() as server:
            short = server.log_file.with_name("short.jinja")
            servers = [server]
            for tags in ("<function={{ c.function.name }}><parameter=key>", ""):
                calls = "{% for c in m.tool_calls or [] %}" + tags + "{% endfor %}"
                short.write_text("{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}")
                servers.append(serve("--chat-template", short, "--ctx", "16384"))
            with servers[1], servers[2]:
                for schema, refusal in self.CASES:
                    for own, request in zip(servers, (as_answer, as_tool, as_tool), strict=True):
                        status, answer = own.exchange(CHAT, request(schema) | {"max_tokens": 24})
                        self.assertEqual(status, 400 if refusal else 200, (str(schema)[:99], answer))
                        self.assertIn(refusal or "", answer.get("error", {}).get("message", ""))
                    servers[1].post(CHAT, as_tool(schema, False) | {"max_tokens": 8})

    def test_run_refuses_the_same(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "schema.json")
            for schema, refusal in self.CASES[:2] + self.CASES[6:10] + self.CASES[15:17]:
                path.write_text(json.dumps(schema))
                outcome = run_outcome("--json-schema", path, "Hello")
                self.assertEqual(outcome.returncode, 2 if refusal else 0, outcome.stderr)
                self.assertIn(refusal or "", outcome.stderr)

    def test_a_costly_pattern_has_one_outcome_with_and_without_a_draft(self):
        patterns = [
            "[a-z ]?" * 80,
            "^" + "[a-z ]?" * 80 + "$",
            "^" + "[a-m]?[g-z ]?" * 20 + "$",
            "e.{12}t",
            "^(.?){60}$",
        ]
        outcomes = []
        for flags in (["--budget", "0"], ["--budget", "15"]):
            with serve(*flags) as server:
                requests = [as_answer(text(400, pattern=own)) | {"seed": seed} for own in patterns for seed in (1, 2)]
                answers = [server.exchange(CHAT, request | {"max_tokens": 30}) for request in requests]
            outcomes.append([(status, answer.get("choices") or answer["error"]) for status, answer in answers])
        self.assertEqual(*outcomes)
        self.assertEqual({status for status, _ in outcomes[0]} - {400}, {200})
