"""The limits of reasoning and of answers, and the stop rules that depend on them."""

from unittest import TestCase

from .harness import CHAT, COMPLETIONS, HELLO, LOOK, MESSAGES, RESPONSES, code, run, serve, template
from .prompts import ASKED, TEMPLATED, assistant, counts, qwen_templates, said, trace, user

# The tiny target ends this by itself, with its 41st token.
FIBONACCI = {"prompt": "def fibonacci(n):"}


class Reasoning(TestCase):
    def test_a_budget_in_any_spelling_gives_the_answer_of_run(self):
        flags = ["--chat-template", template("xml"), "-n", "10", "--ignore-eos", "--temperature", "1", "--seed", "3"]
        expected = {}
        for budget in (2, 4):
            document = run(*flags, "--think-budget", str(budget), "Hello")
            expected[budget] = (document["reasoning"] or "").strip(), document["content"].strip()
            self.assertTrue(document["content"])
        spellings = [{name: 4} for name in ("thinking_budget_tokens", "thinking_token_budget", "budget_tokens")]
        spellings += [{"thinking": {"type": "enabled", "budget_tokens": 4}}, {"reasoning": {"max_tokens": 4}}]
        with serve("--think-budget", "2") as server:
            for path in TEMPLATED:
                for fields in spellings:
                    self.assertEqual(trace(server, path, ASKED[path] | fields)[1:], expected[4], (path, fields))
                self.assertEqual(trace(server, path, ASKED[path] | {"think": True})[1:], expected[2])
                self.assertEqual(trace(server, path, ASKED[path] | {"think": True, "reasoning_budget": -1})[2], "")

    def test_a_stop_string_waits_for_the_answer(self):
        cases = [
            ("xml", "One.\n\nTwo.\n</think>\n\nFirst.\n\nSecond.", "\n\n", ("One.\n\nTwo.", "First.")),
            ("xml", "Q: `</think>` Q:\n</think>\n\nA. Q: b", "Q:", ("Q: `</think>` Q:", "A. ")),
            ("xml", "a</think>b</c>", "</", ("a", "b")),
            ("strict", "<think>\nOne.\n</think>\n\nFirst.\nSecond.", "\n", ("One.", "First.")),
            ("strict", "<thinker> said", "ink", ("", "<th")),
        ]
        for syntax, reply, stop, expected in cases:
            with serve(syntax=syntax, replies=[reply]) as server:
                for path in TEMPLATED:
                    answer = server.post(path, ASKED[path] | {"think": True, "stop": [stop]})
                    self.assertEqual(said(path, answer), expected, (path, reply))
                raw = server.post(COMPLETIONS, {"prompt": "<think>\n", "stop": stop})
                self.assertEqual(said(COMPLETIONS, raw)[1], reply.split(stop)[0])

    def test_the_flags_fill_in_what_a_request_leaves_open(self):
        defaults = ["--effort", "medium", "--chat-template-kwargs", '{"mood": "calm", "enable_thinking": true}']
        cases = [
            ({}, "medium calm<think>"),
            ({"chat_template_kwargs": {"mood": "wild"}}, "medium wild<think>"),
            ({"think": True}, "medium calm<think>"),
            ({"reasoning_effort": "low"}, "low calm<think>"),
            ({"reasoning_effort": "none"}, " calm"),
            ({"thinking": {"type": "disabled"}}, " calm"),
        ]
        with serve(*defaults, syntax="telling") as server:
            for fields, prompt in cases:
                length, _, text = trace(server, COMPLETIONS, {"prompt": f"Hello {prompt}"})
                answer = trace(server, CHAT, ASKED[CHAT] | fields)
                parts = "".join(part.strip() for part in text.split("</think>", 1))
                self.assertEqual((answer[0], answer[1] + answer[2]), (length, parts), fields)

    def test_the_log_says_why_a_new_turn_reads_its_tool_loop_again(self):
        call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
        loop = [user(code(12)), assistant("", reasoning_content="Hm.", tool_calls=[call])]
        loop += [{"role": "tool", "content": code(30, "seen")}]
        kept = {"chat_template_kwargs": {"preserve_thinking": True}}
        cases = [(file, {}, True) for file in (template("xml"), *qwen_templates("qwen3", "qwen3.6"))]
        cases += [
            (file, fields, False)
            for file, fields in zip(qwen_templates("qwen3.6", "qwen3.8"), (kept, {}), strict=False)
        ]
        for file, fields, is_dropped in cases:
            with serve("--chat-template", file) as server:
                body = {"tools": [{"type": "function", "function": LOOK}], "max_tokens": 1, **fields}
                first = server.post(CHAT, body | {"messages": loop})
                second = server.post(CHAT, body | {"messages": [*loop, assistant("Done."), *HELLO]})
                self.assertEqual(server.log().count("preserve_thinking"), is_dropped, file.name)
            self.assertEqual(counts(CHAT, first)[0] - counts(CHAT, second)[1] > 128, is_dropped, file.name)


class StopTokens(TestCase):
    def test_any_token_can_end_an_answer(self):
        free = run("--raw", FIBONACCI["prompt"], "-n", "20")
        with serve() as server:
            for at in (0, 3, 9, 17):
                token = free["tokens"][at]
                first = free["tokens"].index(token)
                answer = server.post(COMPLETIONS, FIBONACCI | {"stop_token_ids": [token], "ignore_eos": at > 5})
                (choice,) = answer["choices"]
                self.assertEqual(
                    (choice["text"], choice["finish_reason"]), ("".join(free["token_texts"][:first]), "stop")
                )
            for path in (CHAT, RESPONSES, MESSAGES):
                body = ASKED[path] | {"stop_token_ids": list(range(64)), "temperature": 9, "seed": 1, "max_tokens": 999}
                self.assertLess(counts(path, server.post(path, body))[2], 999)
            status, document = server.exchange(COMPLETIONS, FIBONACCI | {"stop_token_ids": [4096], "stream": True})
            self.assertEqual((status, document["error"]["param"]), (400, "stop_token_ids"))

    def test_nothing_ends_an_answer_before_min_tokens(self):
        free = run("--raw", FIBONACCI["prompt"], "--logprobs", "3")
        *text, stop = free["token_texts"]
        common = {"max_tokens": 60, "logprobs": 0}
        cases = [{"min_tokens": 40}, {"min_tokens": 41}, {"min_tokens": 55, "temperature": 1, "seed": 2}]
        cases += [{"min_tokens": 30, "stop": "\n"}, {"min_tokens": 9, "stop_token_ids": free["tokens"][2:3]}]
        with serve("--budget", "15") as drafting, serve("--budget", "0") as plain:
            answers = [
                [server.post(COMPLETIONS, FIBONACCI | common | case)["choices"][0] for case in cases]
                for server in (drafting, plain)
            ]
            self.assertEqual(plain.exchange(CHAT, {"messages": HELLO, "min_tokens": 9, "max_tokens": 8})[0], 400)
            # A schema that is complete leaves the model nothing else to write.
            whole = {
                "min_tokens": 50,
                "think": False,
                "response_format": {"type": "json_object", "schema": {"const": 7}},
            }
            self.assertEqual(said(CHAT, drafting.post(CHAT, ASKED[CHAT] | whole))[1].strip(), "7")
        self.assertEqual(*answers)
        tokens = [answer["logprobs"]["tokens"] for answer in answers[0]]
        for case, own in zip(cases, tokens, strict=True):
            self.assertGreater(len(own), case["min_tokens"], case)
        self.assertEqual((tokens[0], tokens[1][:40]), ([*text, stop], text))
        runner_up = next(logprob for token, logprob in free["logprobs"][40] if token not in (4064, 4066))
        self.assertEqual(answers[0][1]["logprobs"]["token_logprobs"][40], runner_up)
        self.assertIn("\n", answers[0][3]["text"])
        self.assertNotIn(text[2], tokens[4][:9])
