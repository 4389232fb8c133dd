"""Text, reasoning, tools and schemas, on each protocol, whole and streamed."""

import json
from unittest import TestCase

import jsonschema

from .harness import EDIT, LOOK, run, serve, template, xml_call
from .protocols import Chat, Reply, each_way

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["cm", "in"]}, "size": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["unit", "size"],
    "additionalProperties": False,
}
# Every value is bounded, since the tiny model would go on for ever.
MEASURE = {
    "name": "measure",
    "parameters": {
        "type": "object",
        "properties": {
            "unit": {"$ref": "#/$defs/unit"},
            "note": {"type": "string", "minLength": 1, "maxLength": 5},
            "box": {"$ref": "#/$defs/box"},
        },
        "required": ["unit", "note", "box"],
        "$defs": {"unit": {"type": "string", "enum": ["cm", "in"]}, "box": SCHEMA},
    },
}


class Conversations(TestCase):
    def test_the_models_own_text_is_that_of_run(self):
        expected = run("--chat-template", template("xml"), "-n", "12", "Write a function.")
        with serve() as server:
            for way in each_way(server):
                reply = way.say("Write a function.").ask(limit=12)
                self.assertEqual(reply.text.strip(), expected["text"].strip(), way)
                self.assertEqual(reply.prompt, len(expected["prompt_tokens"]), way)
                self.assertEqual(reply.generated, len(expected["tokens"]), way)

    def test_reasoning_is_apart_from_the_text(self):
        text = 'Größe 长🙂\n\ndata: [DONE]\n\nevent: "error"'
        with serve(replies=[f"Let me see.\n</think>\n\n{text}"]) as server:
            for way in each_way(server):
                self.assertEqual(way.say("Hello").ask(think=True), Reply(text, "Let me see."), way)

    def test_calls_go_out_and_their_results_come_back(self):
        calls = f"Two things.\n</think>\n\nOn it.\n\n{xml_call('edit', text='a', line=3)}\n{xml_call('look', all=True)}"
        expected = Reply(
            "On it.", "Two things.", [("edit", {"text": "a", "line": 3}), ("look", {"all": True})], "tool_calls"
        )
        sizes = set()
        with serve(replies=[calls, f"More.\n</think>\n\n{xml_call('look')}"]) as server:
            for way in each_way(server):
                first = way.say("Edit it.").ask([EDIT, LOOK], think=True)
                self.assertEqual(first, expected, way)
                results = zip(first.call_ids, ["edited", "seen"], strict=True)
                second = way.report(results).ask([EDIT, LOOK], think=True)
                self.assertEqual(second, Reply("", "More.", [("look", {})], "tool_calls"), way)
                self.assertEqual(len({*first.call_ids, *second.call_ids}), 3, way)
                sizes.add(second.prompt - first.prompt)
        # Each protocol's history gives the same text, and that holds the whole first answer.
        self.assertEqual(len(sizes), 1, sizes)
        self.assertGreater(sizes.pop(), first.generated)

    def test_without_parallel_calls_the_answer_ends_with_the_first(self):
        with serve(replies=[f"{xml_call('look')}\n{xml_call('edit', text='a')}"]) as server:
            for way in each_way(server):
                reply = way.say("Go.").ask([EDIT, LOOK], single=True)
                self.assertEqual(reply, Reply(calls=[("look", {})], finish="tool_calls"), way)

    def test_a_schema_holds_the_models_own_text(self):
        with serve() as server:
            for seed, way in enumerate(each_way(server)):
                reply = way.say("Hello").ask(schema=SCHEMA, temperature=1, seed=seed)
                jsonschema.validate(json.loads(reply.text), SCHEMA)
                self.assertEqual(reply.finish, "stop", way)

    def test_tool_choice_makes_a_model_that_knows_no_tools_call_one(self):
        for syntax in ("xml", "json", "list"):
            with serve(syntax=syntax) as server:
                ways = each_way(server)
                for seed, way in enumerate(ways if syntax == "xml" else ways[:2]):
                    tools, choice = ([LOOK, MEASURE], "measure") if seed % 2 else ([MEASURE], "required")
                    reply = way.say("Hello").ask(tools, choice, single=not seed % 2, temperature=1, seed=seed)
                    ((name, arguments),) = reply.calls
                    self.assertEqual((name, reply.text, reply.finish), ("measure", "", "tool_calls"), (syntax, way))
                    jsonschema.validate(arguments, MEASURE["parameters"])

    def test_a_tool_whose_schema_cannot_be_enforced_is_still_called_unless_it_is_strict(self):
        odd = {"name": "odd", "parameters": {"type": "object", "properties": {"a": {"type": "array", "contains": {}}}}}
        with serve() as server:
            self.assertNotEqual(Chat(server, False).say("Hello").ask([odd], "odd", limit=40).finish, "stop")
            self.assertIn("cannot be enforced", server.log())
            with self.assertRaisesRegex(Exception, "400.*contains"):
                Chat(server, False).say("Hello").ask([odd], "odd", strict=True)

    def test_strict_tools_and_choice_none_leave_text_as_it_is(self):
        with serve() as server:
            for options in ({"strict": True}, {"choice": "none"}):
                way = Chat(server, False).say("Write a function.")
                tools = [{"type": "function", "function": LOOK | {"strict": "strict" in options}}]
                request = {"messages": way.history, "tools": tools, "max_tokens": 8, "reasoning_effort": "none"}
                file = server.log_file.with_name("messages.json")
                file.write_text(json.dumps(request))
                free = run("--chat-template", template("xml"), "--messages", file, "-n", "8")
                self.assertEqual(way.ask([LOOK], limit=8, **options).text, free["content"], options)

    def test_with_choice_none_nothing_is_a_call(self):
        with serve(replies=[xml_call("look")]) as server:
            for way in each_way(server):
                self.assertEqual(way.say("Hello").ask([LOOK], "none").calls, [], way)

    def test_how_tokens_fall_into_steps_changes_no_event(self):
        text = "a = '长🙂'\n" * 4 + "</tool_call>"
        reply = f"{text[:-12]}</think>\n\n{text[:-12]}\n{xml_call('edit', text=text, line=7)}\n{xml_call('look')}"
        body = {"messages": [{"role": "user", "content": reply}], "logprobs": True}
        body["tools"] = [{"type": "function", "function": tool} for tool in (EDIT, LOOK)]
        streams, steps = [], set()
        for flags in (
            ["--budget", "0"],
            ["--budget", "7"],
            *(["-d", "ngram", "--budget", n] for n in ("1", "2", "15")),
        ):
            with serve(*flags, replies=[reply]) as server:
                chunks = list(server.stream("/v1/chat/completions", body))
            streams.append([chunk["choices"] for chunk in chunks])
            steps.add(tuple(chunks[-1]["draftree"]["step_tokens"]))
            self.assertEqual(streams[-1], streams[0], flags)
        self.assertGreaterEqual(len(steps), 4)
        pieces = [
            call["function"]["arguments"] for (choice,) in streams[0] for call in choice["delta"].get("tool_calls", [])
        ]
        self.assertEqual(json.loads("".join(pieces).removesuffix("{}")), {"text": text, "line": 7})
        self.assertGreater(len(pieces), 10, "a string argument is streamed as it comes")
