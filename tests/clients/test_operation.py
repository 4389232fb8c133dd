"""Who may ask, what is refused, the queue, the log, and how the server ends."""

import json
import re
import signal
import socket
import subprocess
from unittest import TestCase

import anthropic
import openai

from scripts.harness.server import JSON, TINY_ON_CPU, events, wait_until

from .harness import BINARY, BODIES, CHAT, COMPLETIONS, ENDLESS, HELLO, LOOK, MESSAGES, RESPONSES, code, serve
from .protocols import Chat, Messages, Responses, anthropic_client, openai_client

TOOLS = [{"type": "function", "function": LOOK}]
# A path, what is added to its smallest body, and words of the refusal.
BAD_FIELDS = [
    (CHAT, {"messages": None}, "`messages` is missing"),
    (CHAT, {"messages": []}, "message"),
    (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "user", "contents": "a"}]}, "content is missing"),
    (CHAT, {"temperature": "hot"}, "`temperature` must be a number"),
    (CHAT, {"top_p": 1.5}, "`top_p` must be a number from 0 to 1"),
    (CHAT, {"max_tokens": 0}, "`max_tokens`"),
    (CHAT, {"n": 129}, "from 1 to 128"),
    (CHAT, {"top_logprobs": 21}, "from 0 to 20"),
    (CHAT, {"stop": ["a"] * 65}, "64 strings"),
    (CHAT, {"logit_bias": {"7": 100}}, "`logit_bias` is not supported"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "`chat_template` is not supported"),
    (CHAT, {"tool_choice": "required"}, "no tools"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "leap"}}}, "leap"),
    (CHAT, {"tools": TOOLS * 1025}, "1024"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}}, "thing"),
    (CHAT, {"response_format": {"type": "json_object", "schema": {"enum": list(range(300_000))}}}, "limit"),
    (COMPLETIONS, {"prompt": [4096]}, "4096"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "`prompt` must be"),
    (COMPLETIONS, {"prompt": ""}, "no tokens"),
    (COMPLETIONS, {"suffix": "a"}, "`suffix` is not supported"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
    (RESPONSES, {"input": [{"content": "a"}]}, "`input[0].role` is missing"),
    (MESSAGES, {"messages": [{"role": "user"}]}, "`messages[0].content` is missing"),
    (MESSAGES, {"tools": [{"name": "a>\nb", "input_schema": {}}]}, "name"),
]
BAD_BODIES = [
    (b"", "not valid JSON"),
    (b'{"a": "\xff"}', "not valid JSON"),
    (b"[]", "must be a JSON object"),
    (b"[" * 100_000, "64 levels"),
    (b"[" + b"0," * 2_000_001, "2000000 JSON values"),
]


class Access(TestCase):
    def test_web_pages_and_rebound_names_are_kept_out(self):
        cases = [
            ({"Host": "evil.example"}, 403),
            ({"Host": "localhost.evil.example:8080"}, 403),
            ({"Host": "evil.example@localhost"}, 403),
            ({"Host": "[::1]:80"}, 200),
            ({"Host": "Box.Example:8080"}, 200),
            ({"Origin": "https://evil.example"}, 403),
            ({"Origin": "http://127.0.0.1.evil.example"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://localhost:3000"}, 200),
            ({"Origin": "https://chat.example"}, 200),
            ({"Content-Type": "text/plain"}, 415),
            ({"Content-Type": "application/json; charset=utf-8"}, 200),
        ]
        with serve("--allow-host", "box.example", "--allow-origin", "https://chat.example/") as server:
            for headers, status in cases:
                with server.send(CHAT, BODIES[CHAT], JSON | headers) as response:
                    allowed = headers.get("Origin") if status == 200 else None
                    self.assertEqual(
                        (response.status, response.headers["Access-Control-Allow-Origin"]), (status, allowed), headers
                    )

    def test_a_key_is_needed_for_all_but_probes_and_preflights(self):
        for flags, environment in ((["--api-key", "sesame"], {}), ([], {"DRAFTREE_API_KEY": "sesame"})):
            with serve(*flags, environment=environment) as server:
                for connect, package in ((openai_client, openai), (anthropic_client, anthropic)):
                    self.assertEqual(len(connect(server, "sesame").models.list().data), 1)
                    for wrong in ("sesam", "sesame1"):
                        self.assertRaises(package.AuthenticationError, connect(server, wrong).models.list)
                self.assertEqual([server.exchange(path)[0] for path in ("/health", "/metrics", CHAT)], [200, 401, 401])
                for head, answer in (
                    ("HEAD / HTTP/1.1", b"HTTP/1.1 200"),
                    (
                        f"OPTIONS {CHAT} HTTP/1.1\r\nOrigin: http://localhost\r\nAccess-Control-Request-Headers: x-a",
                        b"headers: x-a",
                    ),
                ):
                    with socket.create_connection(("127.0.0.1", server.port)) as client:
                        client.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode())
                        self.assertIn(answer, client.recv(4096))
                self.assertNotIn("sesam", server.log())

    def test_wrong_flags_are_refused_before_a_model_is_opened(self):
        with serve() as server:
            for flags, words in (
                (["--host", "0.0.0.0"], "--api-key"),
                (["--api-key", ""], "--api-key"),
                (["--api-key", "a", "--no-auth"], "--no-auth"),
                (["--port", str(server.port)], "--port"),
                (["--top-p", "7"], "top"),
            ):
                ended = subprocess.run(
                    [BINARY, "serve", *TINY_ON_CPU, "-m", "./absent.gguf", *flags], capture_output=True, text=True
                )
                self.assertEqual(ended.returncode, 2, flags)
                self.assertIn(words, ended.stderr)


class Refusals(TestCase):
    def test_a_bad_request_gets_a_400_in_its_protocols_form_before_any_stream(self):
        cases = [(path, BODIES[path] | fields | {"stream": True}, words) for path, fields, words in BAD_FIELDS]
        with serve() as server:
            for path, body, words in cases + [(path, *bad) for path in (CHAT, MESSAGES) for bad in BAD_BODIES]:
                status, document = server.exchange(path, body)
                self.assertEqual((status, document["error"]["type"]), (400, "invalid_request_error"), words)
                self.assertEqual(document.get("type"), "error" if path == MESSAGES else None)
                self.assertIn(words, document["error"]["message"])
            self.assertEqual(server.exchange("/chat/completions", BODIES[CHAT])[0], 404)
            self.assertEqual(server.exchange(CHAT)[0], 405)

    def test_sizes_are_limited(self):
        with serve() as server:
            self.assertEqual(server.exchange(MESSAGES, b"{", JSON | {"Content-Length": str((64 << 20) + 1)})[0], 413)
            self.assertEqual(server.exchange(CHAT, b" " * ((64 << 20) + 1))[0], 413)
            self.assertEqual(server.exchange(CHAT, json.dumps(BODIES[CHAT]).encode().ljust(3 << 20))[0], 200)
            with server.send("/health", headers={"X-Padding": "a" * 70_000}) as response:
                self.assertEqual(response.status, 431)

    def test_nulls_unknown_fields_and_a_byte_order_mark_are_accepted(self):
        extra = dict.fromkeys(["tools", "stop", "seed", "temperature", "response_format"]) | {"colour": 1, "top_k": -1}
        with serve() as server:
            for path, body in BODIES.items():
                self.assertEqual(server.exchange(path, json.dumps(body | extra).encode("utf-8-sig"))[0], 200, path)
            self.assertEqual(server.log().count('"colour"'), 1)

    def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_know(self):
        with serve("--ctx", "64") as server:
            for text in (code(10), "a" * 5_000_000):
                with self.assertRaisesRegex(openai.BadRequestError, "maximum context length is 64 tokens") as caught:
                    Chat(server, True).say(text).ask()
                self.assertEqual(caught.exception.code, "context_length_exceeded")
                with self.assertRaisesRegex(anthropic.BadRequestError, r"prompt is too long: \d+ tokens > 64 maximum"):
                    Messages(server, True).say(text).ask()
                self.assertRaises(openai.BadRequestError, Responses(server, False).say(text).ask)
                last = list(server.stream(RESPONSES, {"input": text}))[-1]
                self.assertEqual(
                    (last["type"], last["response"]["error"]["code"]), ("response.failed", "context_length_exceeded")
                )
            count = anthropic_client(server).messages.count_tokens(
                model="any", messages=[{"role": "user", "content": code(10)}]
            )
            self.assertGreater(count.input_tokens, 64)


class Running(TestCase):
    def test_the_queue_is_first_come_and_a_client_that_leaves_frees_its_place(self):
        with serve("--queue", "2", "--parallel", "1", replies=["a" * 999, "first", "second"]) as server:
            with server.post_unread(COMPLETIONS, ENDLESS):
                wait_until(lambda: server.metrics()["requests_running"])
                waiting = [server.send(COMPLETIONS, {"prompt": "a", "stream": True}) for _ in range(2)]
                with server.send(MESSAGES, BODIES[MESSAGES]) as refused:
                    self.assertEqual((refused.status, json.load(refused)["error"]["type"]), (429, "rate_limit_error"))
                    self.assertGreater(int(refused.headers["Retry-After"]), 0)
                self.assertEqual(server.exchange("/health"), (200, {"status": "ok"}))
                waiting.pop(0).close()
                wait_until(lambda: server.metrics()["requests_waiting"] == 1)
                waiting.append(server.send(COMPLETIONS, {"prompt": "b", "stream": True}))
            texts = ["".join(chunk["choices"][0]["text"] for chunk in events(stream)) for stream in waiting]
            self.assertEqual(texts, ["first", "second"])
            self.assertEqual(server.metrics()[f'requests_total{{route="{COMPLETIONS}",status="499"}}'], 2)

    def test_a_client_that_leaves_ends_its_prefill(self):
        with serve("--ctx", "32768") as server:
            with server.post_unread(COMPLETIONS, {"prompt": [7] * 32000}):
                wait_until(lambda: server.metrics()["requests_running"])
            server.post(COMPLETIONS, BODIES[COMPLETIONS])
            (line,) = [line for line in server.log().splitlines() if "client left" in line]
        self.assertNotIn("first token", line)

    def test_the_log_and_the_metrics_have_the_figures_and_no_prompt(self):
        body = {"messages": [{"role": "user", "content": code(40, "secret")}], "max_tokens": 9, "ignore_eos": True}
        with serve() as server:
            usages = [server.post(CHAT, body)["usage"] for _ in range(2)]
            server.exchange(CHAT, {"messages": [{"role": "secret", "content": "secret"}]})
            log, metrics = server.log(), server.metrics()
        prompt, cached = usages[1]["prompt_tokens"], usages[1]["prompt_tokens_details"]["cached_tokens"]
        cold, warm, refused = [line for line in log.splitlines() if line.startswith(CHAT)]
        self.assertRegex(cold, rf"200 length; .*prompt {prompt} tokens, 0 cached \(.+\); first token after [\d.]+ s")
        self.assertRegex(warm, rf"{cached} cached.*; 9 generated; [\d.]+ tokens/s, [\d.]+ tokens per step")
        self.assertIn("400 invalid_request in messages[0]", refused)
        self.assertNotIn("secret", log)
        names = [
            "prompt_tokens_total",
            "cached_tokens_total",
            "generated_tokens_total",
            "time_to_first_token_seconds_count",
        ]
        self.assertEqual([metrics[name] for name in names], [2 * prompt, cached, 18, 2])
        self.assertTrue(all(re.fullmatch(r'[a-z_]+(\{(\w+="[^"]*",?)+\})?', name) for name in metrics))


class Ending(TestCase):
    def test_sigterm_tells_every_client_before_the_process_ends(self):
        with serve("--parallel", "1") as server:
            running = server.send(COMPLETIONS, ENDLESS | {"stream": True})
            wait_until(lambda: server.metrics()["requests_running"])
            waiting = server.send(MESSAGES, BODIES[MESSAGES] | {"stream": True})
            server.process.terminate()
            for stream in (waiting, running):
                self.assertIn("shutting down", list(events(stream))[-1]["error"]["message"])
            self.assertEqual(server.process.wait(), 128 + signal.SIGTERM)
            self.assertNotIn("error:", server.log())

    def test_after_a_device_error_all_requests_get_a_5xx_and_the_process_fails(self):
        long = {"prompt": code(150), "ignore_eos": True, "max_tokens": 300}
        with serve("--fail-at-step", "40", "--parallel", "1") as server:
            self.assertEqual(server.exchange(CHAT, {"messages": HELLO, "max_tokens": 3})[0], 200)
            with server.post_unread(COMPLETIONS, long | {"max_tokens": 1, "echo": True, "logprobs": 1, "n": 128}):
                wait_until(lambda: server.metrics()["requests_running"])
                failing = server.post_unread(COMPLETIONS, long)
                wait_until(lambda: server.metrics()["requests_waiting"])
                behind = server.send(RESPONSES, BODIES[RESPONSES] | {"stream": True})
            with failing:
                self.assertRegex(failing.makefile("rb").read(), b"(?s)HTTP/1.1 500.*server_error")
            self.assertEqual(list(events(behind))[-1]["type"], "response.failed")
            self.assertEqual(server.process.wait(), 1)
            self.assertIn("error: ", server.log())
