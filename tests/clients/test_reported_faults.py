"""The kinds of fault that users have reported of other servers."""

import json
from unittest import TestCase

from scripts.harness.server import events, wait_until

from .harness import BODIES, COMPLETIONS, EDIT, ENDLESS, LOOK, RESPONSES, code, serve, xml_call
from .protocols import Chat, Messages, Responses, each_way


class ReportedFaults(TestCase):
    def test_a_string_argument_keeps_its_white_space(self):
        texts = ["    if x:\n", "\n\nx\n\n", "\t", "", " ", "a\r\nb\r", '<b> & </tool_call> \\n "', "\u00a0x\u2028"]
        with serve(replies=["\n".join(xml_call("edit", text=text) for text in texts)]) as server:
            for way in each_way(server):
                reply = way.say("Go.").ask([EDIT], limit=999)
                self.assertEqual(reply.calls, [("edit", {"text": text}) for text in texts], way)

    def test_an_argument_has_the_type_of_its_schema(self):
        cases = [
            ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
            ({"type": "string"}, "007", "007"),
            ({"type": ["string", "null"]}, "true", "true"),
            ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "12", 12),
            ({"type": "object"}, '{"a": 1}', {"a": 1}),
            ({"type": "array"}, "[1, 2.5]", [1, 2.5]),
            ({"type": "integer"}, "12345678901234567890", 12345678901234567890),
            ({"type": "boolean"}, "False", False),
            ({"type": "null"}, "None", None),
            ({"type": "integer"}, "many", "many"),
        ]
        schemas, written, read = ({f"p{at}": case[part] for at, case in enumerate(cases)} for part in range(3))
        tool = {"name": "f", "parameters": {"type": "object", "properties": schemas}}
        with serve(replies=[xml_call("f", **written)]) as server:
            for way in each_way(server):
                self.assertEqual(way.say("Go.").ask([tool], limit=999).calls, [("f", read)], way)

    def test_a_cut_call_is_never_passed_off_as_whole(self):
        calls = [("look", {}), ("edit", {"text": "rm -r a/b", "line": 12})]
        whole = f"{xml_call('look')}\n{xml_call('edit', **calls[1][1])}"
        with serve(replies=[whole]) as server:
            ways, seen = each_way(server), set()
            length = Chat(server, False).say("Go.").ask([EDIT, LOOK]).generated
            for limit in range(length // 4, length):
                way = ways[limit % len(ways)]
                way.history = []
                reply = way.say("Go.").ask([EDIT, LOOK], limit=limit)
                self.assertEqual((reply.finish, reply.calls), ("length", calls[: len(reply.calls)]), (way, limit))
                seen.add(len(reply.calls))
            self.assertIn(1, seen)
        # The model itself may also stop short. What it wrote of that call is then shown as text.
        broken = whole[whole.rindex("<tool_call>") : whole.index("/b")].rstrip()
        with serve(replies=[whole[: whole.index("/b")]]) as server:
            for way in each_way(server):
                reply = way.say("Go.").ask([EDIT, LOOK])
                self.assertEqual(
                    (reply.calls, reply.finish, reply.text.rstrip()), (calls[:1], "tool_calls", broken), way
                )

    def test_a_new_system_message_in_each_turn_leaves_the_cache_growing(self):
        with serve("--ctx", "4096", replies=["Done."]) as server:
            for way in (Chat(server, False), Responses(server, True), Messages(server, True)):
                cached = []
                for turn in range(3):
                    way.say(code(60, f"{way}{turn}"[::4])).say(f"It is turn {turn}.", "system")
                    cached.append(way.ask().cached)
                self.assertTrue(cached[0] < cached[1] < cached[2], (way, cached))

    def test_instructions_and_developer_messages_all_reach_the_prompt(self):
        for syntax in ("xml", "json"):
            with serve(syntax=syntax) as server:

                def size(instructions="a", first="a", later="a"):
                    items = [
                        ("developer", first),
                        ("user", "Hi"),
                        ("assistant", "Yes?"),
                        ("developer", later),
                        ("user", "So"),
                    ]
                    items = [{"role": role, "content": [{"type": "input_text", "text": text}]} for role, text in items]
                    body = BODIES[RESPONSES] | {"instructions": instructions, "input": items}
                    return server.post(RESPONSES, body)["usage"]["input_tokens"]

                for place in ("instructions", "first", "later"):
                    self.assertEqual(size(**{place: "a b c d"}), size() + 3, (syntax, place))

    def test_hosted_tools_are_skipped_and_the_function_beside_them_works(self):
        declared = {
            Chat: [{"type": "web_search"}, {"type": "function", "function": LOOK}],
            Responses: [
                {"type": "web_search"},
                {"type": "image_generation"},
                {"type": "function", "strict": False, **LOOK},
            ],
            Messages: [{"type": "web_search_20250305", "name": "web_search"}, {"name": "look", "input_schema": {}}],
        }
        with serve(replies=[xml_call("look")]) as server:
            for way in each_way(server):
                request = way.say("Go.").request([], None, False, None, False, 99, False) | {"model": "any"}
                request = {key: value for key, value in request.items() if value is not None}
                reply = way.send(request | {"extra_body": {"tools": declared[type(way)]}})
                self.assertEqual(reply.calls, [("look", {})], way)
            self.assertEqual(server.log().count('a tool of type "web_search"'), 1)

    def test_the_cache_changes_no_token_and_no_log_probability(self):
        prompts = [code(40), code(40), code(60), code(30, "other"), code(60)]
        # No checkpoint lies this early, so the first of these leaves one for the second.
        prompts += [code(35) + "def", code(35) + "class"]
        options = [{}, {"temperature": 0.8, "seed": 5, "presence_penalty": 1}]
        bodies = [{"prompt": text, "max_tokens": 8, "logprobs": 3} | options[at % 2] for at, text in enumerate(prompts)]
        with serve() as warm, serve("--cache-memory", "0", "--budget", "0") as cold:
            answers = [[server.post(COMPLETIONS, body) for body in bodies] for server in (warm, cold)]
        self.assertEqual(*([answer["choices"] for answer in each] for each in answers))
        cached = [[bool(a["usage"]["prompt_tokens_details"]["cached_tokens"]) for a in each] for each in answers]
        self.assertEqual(cached, [[False, True, True, False, True, False, True], [False] * 7])

    def test_a_schema_begins_after_reasoning_even_inside_a_step(self):
        schema = {
            "type": "object",
            "properties": {"a": {"type": "boolean"}},
            "required": ["a"],
            "additionalProperties": False,
        }
        # The tiny model seldom ends its reasoning, but at this temperature it does so by chance.
        reply = 'So.\n</think>\n\n{"a": true}'
        for flags in (["--budget", "0"], ["-d", "ngram", "--budget", "15"]):
            with serve(*flags, replies=[reply]) as server:
                for way in each_way(server):
                    answer = way.say(reply).ask(schema=schema, think=True)
                    self.assertEqual((answer.reasoning, json.loads(answer.text)), ("So.", {"a": True}), way)

    def test_a_waiting_stream_gets_heartbeats_and_then_its_answer(self):
        beats = [b": heartbeat\n", b": heartbeat\n", b"event: response.in_progress\n", b"event: ping\n"]
        with serve("--heartbeat", "20", "--parallel", "1") as server:
            with server.post_unread(COMPLETIONS, ENDLESS):
                wait_until(lambda: server.metrics()["requests_running"])
                streams = [server.send(path, body | {"stream": True}) for path, body in BODIES.items()]
                for stream, beat in zip(streams, beats, strict=True):
                    for _ in range(3):
                        self.assertIn(beat, iter(stream.readline, b""))
            ends = [list(events(stream))[-1] for stream in streams]
        self.assertEqual([end["choices"][0]["finish_reason"] for end in ends[:2]], ["length"] * 2)
        self.assertEqual([end["type"] for end in ends[2:]], ["response.incomplete", "message_stop"])
