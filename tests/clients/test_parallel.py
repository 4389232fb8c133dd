"""Requests and choices that run together."""

from concurrent.futures import ThreadPoolExecutor
from unittest import TestCase

from scripts.harness.server import events, wait_until

from .harness import BODIES, COMPLETIONS, code, serve

SAMPLED = {"temperature": 0.9, "max_tokens": 12, "logprobs": 1, "ignore_eos": True}
LONG = {"prompt": "import", "ignore_eos": True, "max_tokens": 2000}


def essence(choice):
    return choice["text"], choice["logprobs"]["token_logprobs"]


class Together(TestCase):
    def test_choices_and_prompts_read_their_start_once_and_get_their_solo_answers_in_order(self):
        prompts = [code(40), code(40) + code(9, "other")]
        body = SAMPLED | {"prompt": prompts, "n": 3, "seed": 5}
        with serve("--parallel", "1", "--cache-memory", "0", "--budget", "0") as server:
            alone = [SAMPLED | {"prompt": prompt, "seed": seed} for prompt in prompts for seed in (5, 6, 7)]
            expected = [essence(server.post(COMPLETIONS, own)["choices"][0]) for own in alone]
        with serve() as server:
            self.assertEqual([essence(choice) for choice in server.post(COMPLETIONS, body)["choices"]], expected)
            metrics, texts = server.metrics(), [""] * 6
            for chunk in server.stream(COMPLETIONS, body):
                texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
        self.assertEqual(texts, [text for text, _ in expected])
        self.assertGreater(metrics["cached_tokens_total"], 0.6 * metrics["prompt_tokens_total"])

    def test_a_short_request_passes_a_long_one_and_the_log_tells_of_that(self):
        with serve() as server, server.post_unread(COMPLETIONS, LONG | {"n": 3}):
            wait_until(lambda: server.metrics()["runs_running"] == 3)
            server.post(COMPLETIONS, BODIES[COMPLETIONS])
            self.assertRegex(server.log(), r"200 length; .*; 1 running, 0 waiting, [1-9]\d* of \d+ pages in use")

    def test_requests_that_outgrow_the_pool_are_swapped_and_all_end(self):
        body = LONG | {"max_tokens": 400}
        with serve("--ctx", "512", "--parallel", "2") as server:
            choices = server.post(COMPLETIONS, body | {"n": 2})["choices"]
            self.assertEqual(choices[0]["text"], choices[1]["text"])
            self.assertEqual(server.metrics()["swaps_total"], 1)
            self.assertIn("swaps 1", server.log())

    def test_more_dropped_connections_than_slots_leave_full_capacity(self):
        with serve("--parallel", "2") as server, ThreadPoolExecutor(5) as threads:

            def leave(number):
                with server.send(
                    COMPLETIONS, LONG | {"prompt": code(150 * (number % 2) + 1), "stream": True}
                ) as stream:
                    if number % 2 == 0:
                        next(events(stream))

            list(threads.map(leave, range(5)))
            wait_until(lambda: server.log().count("client left") == 5)
            metrics = server.metrics()
        self.assertEqual([metrics[name] for name in ("slots_free", "pages_used", "runs_running")], [2, 0, 0])
