"""How an answer is read: what becomes a call, and with which arguments.

The first case of each list runs in every protocol, whole and streamed. Each other one runs whole in one protocol, and
streamed in another.
"""

import json
from unittest import TestCase

from .harness import CHAT, HELLO, serve, xml_call
from .protocols import Reply, each_way


def tool(name, **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
TOOLS = [tool("sh", cmd=STRING, timeout=INTEGER), tool("read", path=STRING, limit=INTEGER)]
RM, LS = xml_call("sh", cmd="rm -r build"), xml_call("sh", cmd="ls")
JSON_RM = json_call("sh", cmd="rm -r build")
ONLY_LS = [("sh", {"cmd": "ls"})]


def calling(calls, text="", reasoning=""):
    return Reply(text, reasoning, calls, "tool_calls")


class Reading(TestCase):
    def expect(self, cases, syntax="xml", tools=TOOLS, **options):
        """Each case is what the model says, and the reply. Without a reply, the client gets that text as it is."""
        cases = [(case, Reply(case)) if isinstance(case, str) else case for case in cases]
        runs = [
            (*case, way) for at, case in enumerate(cases) for way in (range(6) if at == 0 else [at % 6, (at + 3) % 6])
        ]
        with serve("-d", "none", "--budget", "0", replies=[said for said, _, _ in runs], syntax=syntax) as server:
            for said, expected, number in runs:
                way = each_way(server)[number]
                with self.subTest(way=way, said=said):
                    self.assertEqual(way.say("Go.").ask(tools, limit=999, **options), expected)


class QuotedText(Reading):
    def test_a_call_in_the_reasoning_counts_only_if_the_turn_ends_with_it(self):
        weighed, unfinished = f"I could do\n{RM}\nbut no.", RM[: RM.index("\n</parameter>")]
        closed = [weighed, RM, JSON_RM, unfinished, f"After `</think>` I might do\n{RM}", f"```\n</think>\n{RM}\n```"]
        cases = [(f"{thought}\n</think>\n\n{LS}", calling(ONLY_LS, reasoning=thought)) for thought in closed]
        cases += [
            (f"{weighed}\n{LS}", calling(ONLY_LS, reasoning=weighed)),
            (weighed, Reply("", weighed)),
            (f"```\n{RM}", Reply("", f"```\n{RM}")),
            # The model forgot to close its fence.
            (f"```sh\nls\n</think>\n\nSo:\n\n{LS}", calling(ONLY_LS, "So:", "```sh\nls")),
        ]
        self.expect(cases, think=True)
        self.expect(cases[:2], think=True, single=True)

    def test_an_example_is_text(self):
        quoted = [
            f"Like this:\n```xml\n{RM}\n```",
            f"~~~\n{RM}\n~~~",
            f"````md\n```\n{JSON_RM}\n```\n{RM}\n````",
            f"```md\n```py\nx\n```\n{RM}\n```",
            f"- Step one: ```xml\n  {RM}\n  ```",
            f"Never write `{RM}`.",
            f'The log said "{RM}" twice.',
            f"It says “{JSON_RM}”.",
            "> " + RM.replace("\n", "\n> "),
            "So:\n\n    " + RM.replace("\n", "\n    "),
            f"<pre>\n{RM}\n</pre>",
            "The tag <function=sh> names a tool, after <tool_call> has opened.",
        ]
        self.expect([*quoted, *((f"{text}\n\n{LS}", calling(ONLY_LS, text)) for text in quoted[::3])])

    def test_a_stray_quote_hides_no_call(self):
        texts = ["The ` key.", 'A 5" disk, "so', "It's the user's `ls`", "Use ``` for fences.", "~~ok~~ don`t\n\nSo."]
        texts += ["```sh\nls```", f"```\nSay ```\n{RM}```"]
        self.expect([(f"{text}\n{LS}", calling(ONLY_LS, text)) for text in texts])

    def test_nothing_opens_or_closes_inside_an_answer_in_json(self):
        inline = RM.replace("\n", "")
        answers = [{"note": RM}, {"note": inline}, [f'a \\" {JSON_RM}'], inline, {"a": "` </think>", inline: "'"}]
        cases = [json.dumps(answer, indent=indent) for answer in answers for indent in (None, 1)]
        self.expect(cases, schema={"type": ["object", "array", "string"]})
        self.expect([(f"So.\n</think>\n\n{text}", Reply(text, "So.")) for text in cases[2::6]], think=True)


class Values(Reading):
    def test_markup_never_leaks_into_a_value(self):
        whole = xml_call("read", path="a.txt", limit=5)
        slips = ["", "</paramter>\n", "</parameter>\n</parameter>\n", "</path>\n", "</param\n", "<parameter>\n"]
        said = [whole.replace("</parameter>\n", slip, 1) for slip in slips]
        said += [whole.replace("5\n</parameter>\n", f"5\n{slip}") for slip in slips[:3]]
        said += [whole.replace("\n", "").replace("</parameter>", "", 1), whole.replace("a.txt\n", "a.txt")]
        cases = [(text, calling([("read", {"path": "a.txt", "limit": 5})])) for text in said]
        # The model gave up its call and began another. That is no call, and gives none.
        self.expect([*cases, whole[: whole.index("</parameter>")] + RM])

    def test_a_value_may_hold_whole_calls(self):
        texts = [f"{RM}\n{RM}", f"```\n{JSON_RM}\n```", "<p>\n<parameter=x>\n1\n</parameter>", "<path>a</path>"]
        self.expect([(xml_call("read", path=text), calling([("read", {"path": text})])) for text in texts])

    def test_a_value_is_typed_by_the_whole_schema(self):
        optional, words = {"type": ["string", "null"]}, {"type": "array", "items": STRING}
        cases = [
            (optional, "null", None),
            (optional, "None", None),
            (optional, "nullable", "nullable"),
            ({"anyOf": [STRING, NULL]}, "null", None),
            ({"oneOf": [STRING, {"$ref": "#/properties/p0"}, {"type": "boolean"}]}, "True", True),
            ({"type": "string", "nullable": True}, "None", None),
            ({"enum": ["1", 2, None]}, "1", "1"),
            ({"enum": ["1", 2, None]}, "2", 2),
            ({"anyOf": [STRING, INTEGER | {"minimum": 10}]}, "5", "5"),
            ({"anyOf": [STRING, words]}, '["a"]', ["a"]),
            ({"anyOf": [STRING, words]}, "[1]", "[1]"),
            (STRING, "null", "null"),
            (words, "['a', 'b']", ["a", "b"]),
            (words, """['it\\'s', 'a "b"', "True",]""", ["it's", 'a "b"', "True"]),
            ({"type": "object"}, '{"a": True}', {"a": True}),
            ({"properties": {}}, "{'a': [None, False, 1e3]}", {"a": [None, False, 1000.0]}),
        ]
        schemas, written, read = ({f"p{at}": case[part] for at, case in enumerate(cases)} for part in range(3))
        self.expect([(xml_call("f", **written), calling([("f", read)]))], tools=[tool("f", **schemas)])

    def test_a_later_argument_may_decide_the_type_of_an_earlier_one(self):
        forms = [{"properties": {"v": kind, "as": {"const": kind["type"]}}} for kind in (INTEGER, STRING)]
        cases = [{"v": 12, "as": "integer"}, {"v": "12", "as": "string"}]
        tools = [{"name": "f", "parameters": {"anyOf": forms}}]
        self.expect([(xml_call("f", **values), calling([("f", values)])) for values in cases], tools=tools)


class Slips(Reading):
    def test_a_slip_in_json_is_mended_or_shown_as_text(self):
        mended = [
            (r'{"name": "sh", "arguments": {"cmd": "grep \d+"}}', {"cmd": r"grep \d+"}),
            (r'{"name": "sh", "arguments": {"cmd": "cd C:\users"}}', {"cmd": r"cd C:\users"}),
            ('{"name": "sh", "cmd": "ls"}', {"cmd": "ls"}),
            ('{"type": "function", "name": "sh", "args": {"cmd": "ls"}}', {"cmd": "ls"}),
            ('{"function": {"name": "sh", "arguments": "{\\"cmd\\": \\"ls\\"}"}}', {"cmd": "ls"}),
            ("{'name': 'sh', 'arguments': {'cmd': 'ls', 'timeout': None,}}", {"cmd": "ls", "timeout": None}),
            ('{"name": "sh", "arguments": {"cmd": "ls"}, "timeout": 5}}', {"cmd": "ls", "timeout": 5}),
        ]
        broken = [
            '{"name": "sh", "arguments": {"cmd": "echo "hi""}}',
            r'{"name": "sh", "arguments": {"cmd": "grep \bword\d"}}',
            '{"name": "sh", "arguments": ["ls"]}',
        ]
        cases = [(f"<tool_call>\n{text}\n</tool_call>", calling([("sh", values)])) for text, values in mended]
        self.expect([*cases, *(f"<tool_call>\n{text}\n</tool_call>" for text in broken)], "json")
        # A stream has begun this call before it breaks, so it runs in every protocol.
        self.expect([f"<tool_call>\n{broken[0]}\n</tool_call>"], "json")

    def test_a_call_without_its_opener_is_a_call(self):
        bare = LS.removeprefix("<tool_call>\n")
        self.expect(
            [
                (bare, calling(ONLY_LS)),
                (f"I will look.\n\n{bare}\n{bare}", calling(ONLY_LS * 2, "I will look.")),
                (bare.removesuffix("\n</tool_call>"), calling(ONLY_LS)),
                ("Now." + bare.replace("\n", ""), calling(ONLY_LS, "Now.")),
                bare.replace("=sh", "=unknown"),
            ]
        )

    def test_a_bare_object_is_a_call_where_the_template_asks_for_one(self):
        bare = '{"name": "sh", "parameters": {"cmd": "ls"}}'
        cases = [(text, calling(ONLY_LS)) for text in (bare, f'\n{{"type": "function", {bare[1:]}\n')]
        texts = [f"{bare} would list it.", f"Write {bare}", bare.replace("sh", "Ann"), '{"name": "sh", "age": 1}']
        self.expect([*cases, (f"{bare}; {bare}", calling(ONLY_LS * 2)), *texts], "bare")
        self.expect([bare], "json")


class BegunAnswers(TestCase):
    def test_the_reader_goes_on_from_what_was_begun(self):
        cases = [("```\n", RM, RM, []), ("a <", "b", "b", []), (LS[:15], LS[15:], None, ["ls"])]
        cases += [(f"{RM}\n{LS[:-38]}", LS[-38:], None, ["ls"])]
        request = {"tools": [{"type": "function", "function": TOOLS[0]}], "continue_final_message": True}
        with serve(replies=[said for _, said, _, _ in cases]) as server:
            for begun, _, text, commands in cases:
                messages = [*HELLO, {"role": "assistant", "content": begun}]
                message = server.post(CHAT, request | {"messages": messages})["choices"][0]["message"]
                calls = [json.loads(call["function"]["arguments"])["cmd"] for call in message.get("tool_calls", [])]
                self.assertEqual((message["content"], calls), (text, commands), begun)
