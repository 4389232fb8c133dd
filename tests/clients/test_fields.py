"""Each field of a request is obeyed, is harmless, or gets a 400, on every endpoint."""

from unittest import TestCase

from .harness import BODIES, CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, code, serve
from .prompts import ASKED, TEMPLATED, counts, said, trace, user
from .protocols import anthropic_client, openai_client

# A field, a value of it that asks for nothing, and one that would change the answer.
REFUSED = [
    ("typical_p", 1.0, 0.9),
    ("mirostat", 0, 2),
    ("dry_multiplier", 0.0, 0.8),
    ("xtc_probability", 0, 0.5),
    ("top_n_sigma", -1, 1),
    ("top_a", 0, 0.1),
    ("use_beam_search", False, True),
    ("bad_words", [], ["a"]),
    ("logit_bias", {}, {"7": -100}),
    ("include_stop_str_in_output", False, True),
    ("skip_special_tokens", True, False),
    ("format", "", "json"),
    ("modalities", ["text"], ["text", "audio"]),
    ("mcp_servers", [], [{"type": "url"}]),
]
HARMLESS = {"cache_prompt": True, "keep_alive": "5m", "mirostat_tau": 5, "provider": {"order": ["a"]}, "draftree": {}}


class Fields(TestCase):
    def test_a_field_that_cannot_be_obeyed_is_refused_unless_it_asks_for_nothing(self):
        with serve() as server:

            def expect_refusal(path, fields, name):
                status, document = server.exchange(path, BODIES[path] | fields)
                self.assertEqual(status, 400, (path, fields))
                self.assertIn(f"`{name}`", document["error"]["message"])

            for path, body in ASKED.items():
                neutral = {name: value for name, value, _ in REFUSED}
                self.assertEqual(trace(server, path, body | neutral | HARMLESS), trace(server, path, body))
                for name, _, value in REFUSED:
                    expect_refusal(path, {name: value}, name)
                expect_refusal(path, {"options": {"mirostat": 1}}, "mirostat")
            self.assertNotIn("ignored", server.log())
            for path, name, value in [
                (MESSAGES, "n", 2),
                (MESSAGES, "logprobs", True),
                (RESPONSES, "n", 2),
                (CHAT, "echo", True),
                (CHAT, "system", "Be brief."),
                (CHAT, "add_generation_prompt", False),
                (COMPLETIONS, "tools", [{"name": "f"}]),
                (COMPLETIONS, "thinking_budget_tokens", 5),
            ]:
                expect_refusal(path, {name: value}, name)

    def test_every_spelling_of_a_setting_is_obeyed_on_every_endpoint(self):
        limits = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_new_tokens"]
        limits = [{name: 3} for name in limits] + [{"options": {"num_predict": 3}}]
        on = [{"enable_thinking": True}, {"think": True}, {"think": "high"}, {"thinking": {"type": "enabled"}}]
        on += [{"reasoning": {"enabled": True}}, {"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}]
        off = [{"enable_thinking": False}, {"think": False}, {"thinking": {"type": "disabled"}}]
        off += [{"reasoning": {"enabled": False}}, {"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}]
        with serve() as server:
            for path, body in ASKED.items():
                for limit in limits:
                    self.assertEqual(counts(path, server.post(path, body | limit | {"ignore_eos": True}))[2], 3, limit)
                wrapped = {"temperature": None, "options": {"temperature": 0, "repetition_penalty": 3}}
                direct = trace(server, path, body | {"temperature": 0, "repeat_penalty": 3})
                self.assertEqual(trace(server, path, body | wrapped), direct)
                self.assertNotEqual(trace(server, path, body | {"temperature": 0}), direct)
            thinking, plain = (trace(server, CHAT, ASKED[CHAT] | switch[0]) for switch in (on, off))
            self.assertTrue(thinking[1] and plain[2])
            for path in TEMPLATED:
                for switch, expected in [(each, thinking) for each in on] + [(each, plain) for each in off]:
                    self.assertEqual(trace(server, path, ASKED[path] | switch), expected, (path, switch))

    def test_reasoning_can_be_hidden_and_has_all_its_events_otherwise(self):
        with serve(replies=["Hm.\n</think>\n\nHi."]) as server:
            for path in TEMPLATED:
                for hidden in ({"reasoning": {"exclude": True}}, {"include_reasoning": False}):
                    self.assertEqual(said(path, server.post(path, ASKED[path] | hidden | {"think": True})), ("", "Hi."))
            events = list(openai_client(server).responses.create(model="any", input="Hello", stream=True))
            message = server.post(CHAT, ASKED[CHAT])["choices"][0]["message"]
        names = [event.type.removeprefix("response.") for event in events if not event.type.endswith(".delta")]
        item = ["output_item.added", "content_part.added", "{}_text.done", "content_part.done", "output_item.done"]
        self.assertEqual(names[2:-1], [name.format(kind) for kind in ("reasoning", "output") for name in item])
        parts = [(event.part.type, event.part.text) for event in events if "content_part" in event.type]
        self.assertEqual(parts[:2], [("reasoning_text", ""), ("reasoning_text", "Hm.")])
        self.assertIsNone(message["refusal"])

    def test_anthropics_limit_of_zero_warms_the_cache_and_a_full_context_has_its_own_reason(self):
        request = {"model": "any", "messages": [user(code(20))], "extra_body": {"ignore_eos": True}}
        with serve("--ctx", "256") as server:
            messages = anthropic_client(server).messages
            warming, full = (messages.create(**request, max_tokens=limit) for limit in (0, 999))
            with messages.stream(**request, max_tokens=999) as stream:
                streamed = stream.get_final_message()
            cut = messages.create(**request, max_tokens=2)
            others = [server.post(path, ASKED[path] | {"ignore_eos": True}) for path in (CHAT, RESPONSES)]
            self.assertEqual(
                list(server.stream(MESSAGES, {"messages": HELLO, "max_tokens": 0}))[-1]["type"], "message_stop"
            )
        self.assertEqual((warming.content, warming.stop_reason, warming.usage.output_tokens), ([], "max_tokens", 0))
        self.assertGreaterEqual(full.usage.cache_read_input_tokens, 128)
        reasons = [answer.stop_reason for answer in (full, streamed, cut)]
        self.assertEqual(reasons, ["model_context_window_exceeded"] * 2 + ["max_tokens"])
        self.assertEqual((others[0]["choices"][0]["finish_reason"], others[1]["status"]), ("length", "incomplete"))
