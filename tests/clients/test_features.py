"""What is particular to one protocol, and where sampling settings come from."""

import json
import tempfile
from pathlib import Path
from unittest import TestCase

from scripts.harness.runs import FIXTURES

from .harness import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, run, serve, template, xml_call
from .protocols import anthropic_client, openai_client

# What transformers made of the tiny target.
REFERENCE = json.loads((FIXTURES / "expected.json").read_text())


class Completions(TestCase):
    def test_an_echoed_prompt_has_the_log_probabilities_of_transformers(self):
        cases = [case for case in REFERENCE if len(case["tokens"]) >= 24][:3]
        with serve() as server:
            prompts = [case["prompt_tokens"] + case["tokens"][:24] for case in cases]
            create = openai_client(server).with_options().completions.with_raw_response.create
            answer = json.loads(create(model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=1).text)
            scoring = server.post(COMPLETIONS, {"prompt": prompts[0], "echo": True, "logprobs": 0, "max_tokens": 0})
        errors = []
        for case, prompt, choice in zip(cases, prompts, answer["choices"], strict=True):
            own, top = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
            self.assertEqual((len(own), own[0], top[0]), (len(prompt) + 1, None, None))
            self.assertTrue(all(max(best.values()) >= value for best, value in zip(top[1:], own[1:], strict=True)))
            errors += [abs(value - best[0][1]) for value, best in zip(own[-25:-1], case["top"], strict=False)]
        # Activations of 8 bits cost 0.006 on average, and 0.1 at worst.
        self.assertLess(sum(errors) / len(errors), 0.02)
        first = answer["choices"][0]["logprobs"]["token_logprobs"]
        self.assertEqual(scoring["choices"][0]["logprobs"]["token_logprobs"], first[:-1])
        self.assertEqual(scoring["usage"]["completion_tokens"], 0)

    def test_text_stops_and_offsets_are_the_same_whole_and_streamed(self):
        free = run("--raw", "def größe(", "-n", "16")["text"]
        stop = free[12:15]
        request = {"model": "any", "prompt": "def größe(", "echo": True, "stop": [*"¡¢£¤¥", stop], "max_tokens": 16}
        with serve() as server:
            completions = openai_client(server).completions
            (whole,) = completions.create(**request).choices
            chunks = [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, request | {"logprobs": 0})]
        self.assertEqual((whole.text, whole.finish_reason), ("def größe(" + free[: free.index(stop)], "stop"))
        self.assertEqual("".join(chunk["text"] for chunk in chunks), whole.text)
        tokens, offsets = ([x for chunk in chunks for x in chunk["logprobs"][key]] for key in ("tokens", "text_offset"))
        for token, offset in zip(tokens, offsets, strict=True):
            self.assertTrue(token.startswith("bytes:") or ("def größe(" + free).startswith(token, offset), token)

    def test_the_limit_is_clamped_to_the_room_that_is_left(self):
        with serve("--ctx", "40") as server:
            answer = server.post(COMPLETIONS, {"prompt": [7] * 30, "max_tokens": 32000, "ignore_eos": True})
            (model,) = openai_client(server).models.list()
        self.assertEqual((answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]), (40, "length"))
        self.assertEqual((model.id, model.max_model_len), (answer["model"], 40))


class Chat(TestCase):
    def test_choices_take_seeds_in_a_row_and_log_probabilities_are_those_of_run(self):
        flags = ["--chat-template", template("xml"), "-n", "6", "--temperature", "1.5", "--logprobs", "2", "Hello"]
        expected = [run(*flags, "--seed", seed) for seed in ("8", "9")]
        request = {"model": "any", "messages": HELLO, "reasoning_effort": "none", "max_tokens": 6, "n": 2}
        request |= {"temperature": 1.5, "seed": 8, "logprobs": True, "top_logprobs": 2}
        with serve() as server:
            completions = openai_client(server).chat.completions
            whole, streamed = completions.create(**request), list(completions.create(**request, stream=True))
        self.assertEqual(
            (whole.usage.prompt_tokens, whole.usage.completion_tokens), (len(expected[0]["prompt_tokens"]), 12)
        )
        self.assertEqual(whole.draftree.keys(), expected[0]["stats"].keys())
        for choice, document in zip(whole.choices, expected, strict=True):
            entries = choice.logprobs.content
            self.assertEqual(
                b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace"), document["text"]
            )
            tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
            self.assertEqual(tops, [[logprob for _, logprob in top] for top in document["logprobs"]])
            parts = [
                part for chunk in streamed for part in chunk.choices if part.index == choice.index and part.logprobs
            ]
            self.assertEqual([entry for part in parts for entry in part.logprobs.content], entries)


class Responses(TestCase):
    def test_namespaces_and_custom_tools_are_flattened_and_restored(self):
        patch = '*** Begin\n+  "a"\\\n*** End\n'
        inner = {"type": "function", "name": "find", "parameters": {"properties": {"n": {"type": "integer"}}}}
        tools = [
            {"type": "namespace", "name": "mcp__docs", "description": "Docs", "tools": [inner]},
            {
                "type": "custom",
                "name": "apply_patch",
                "format": {"type": "grammar", "syntax": "lark", "definition": "a"},
            },
        ]
        calls = xml_call("mcp__docs__find", n=2) + xml_call("apply_patch", input=patch)
        with serve(replies=[calls]) as server:
            request = {"model": "any", "input": HELLO, "tools": tools, "reasoning": {"effort": "none"}}
            responses = openai_client(server).responses
            whole, streamed = responses.create(**request), list(responses.create(**request, stream=True))
            for find, apply in (whole.output, [event.item for event in streamed if event.type.endswith("item.done")]):
                self.assertEqual(
                    (find.namespace, find.name, json.loads(find.arguments)), ("mcp__docs", "find", {"n": 2})
                )
                self.assertEqual((apply.type, apply.name, apply.input), ("custom_tool_call", "apply_patch", patch))

            def size(history):
                return server.post(RESPONSES, request | {"input": HELLO + history})["usage"]["input_tokens"]

            outputs = [
                {"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in whole.output
            ]
            plain = [("mcp__docs__find", {"n": 2}), ("apply_patch", {"input": patch})]
            plain = [
                {"type": "function_call", "call_id": item.call_id, "name": name, "arguments": json.dumps(arguments)}
                for item, (name, arguments) in zip(whole.output, plain, strict=True)
            ]
            self.assertEqual(size([item.model_dump() for item in whole.output] + outputs), size(plain + outputs))


class Messages(TestCase):
    def test_what_claude_code_sends_is_counted_as_it_runs(self):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        history = [
            *HELLO,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]},
            {"role": "system", "content": "Be brief."},
        ]
        system = [{"type": "text", "text": "You help.", "cache_control": {"type": "ephemeral"}}]
        billing = [{"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b;"}]
        request = {
            "model": "any",
            "messages": history,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
        }
        with serve() as server:
            messages = anthropic_client(server).beta.messages
            counts = [
                messages.count_tokens(**request, system=blocks).input_tokens for blocks in (system, billing + system)
            ]
            usage = messages.create(
                **request, system=billing + system, max_tokens=1, context_management={"edits": []}
            ).usage
        self.assertEqual(counts, [usage.input_tokens + usage.cache_read_input_tokens] * 2)

    def test_a_stop_sequence_is_named_and_a_last_assistant_message_is_continued(self):
        with serve(replies=["one, two; three"]) as server:
            request = {"model": "any", "max_tokens": 50, "messages": HELLO, "stop_sequences": ["three", "; t"]}
            answer = anthropic_client(server).messages.create(**request)
            begun = server.post(MESSAGES, request | {"messages": [*HELLO, {"role": "assistant", "content": "a b c"}]})
        self.assertEqual(
            (answer.content[0].text, answer.stop_reason, answer.stop_sequence), ("one, two", "stop_sequence", "; t")
        )
        self.assertEqual(begun["usage"]["input_tokens"], answer.usage.input_tokens + 3)


class Sampling(TestCase):
    def test_a_setting_comes_from_the_request_then_the_flags_then_models_toml(self):
        catalog = f"""
            [sampling.mine]
            default = {{ temperature = 2, top_k = 9, presence_penalty = 1.5 }}
            thinking = {{ temperature = 3, presence_penalty = 0 }}
            [[model]]
            name = "tiny"
            sampling = "mine"
            sources = [{json.dumps(str(FIXTURES / "target-q4_k_m.gguf"))}]
        """
        cases = [
            ({"enable_thinking": False}, "--temperature 2 --top-k 30 --presence-penalty 1.5"),
            ({}, "--think --temperature 3 --top-k 30"),
            ({"enable_thinking": False, "top_k": 3, "presence_penalty": 0}, "--temperature 2 --top-k 3"),
            ({"temperature": 0, "repeat_penalty": 1.5}, "--think --repeat-penalty 1.5"),
        ]
        with tempfile.TemporaryDirectory() as config:
            Path(config, "draftree").mkdir()
            Path(config, "draftree", "models.toml").write_text(catalog)
            with serve("-m", "tiny", "--top-k", "30", "--seed", "4", environment={"XDG_CONFIG_HOME": config}) as server:
                for fields, flags in cases:
                    (choice,) = server.post(CHAT, {"messages": HELLO, "max_tokens": 16, **fields})["choices"]
                    expected = run(
                        "--chat-template", template("xml"), "-n", "16", "--seed", "4", *flags.split(), "Hello"
                    )
                    said = choice["message"].get("reasoning_content", ""), choice["message"]["content"]
                    self.assertEqual(said, (expected["reasoning"] or "", expected["content"] or ""), fields)
