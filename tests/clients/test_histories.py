"""No item of a history ends its conversation, and no text in one is lost."""

import base64
import json
import shutil
import tempfile
from pathlib import Path
from unittest import TestCase

from scripts.harness.runs import FIXTURES
from scripts.harness.server import Server

from .harness import BINARY, CHAT, HELLO, LOOK, MESSAGES, RESPONSES, code, serve, template, xml_call
from .prompts import assistant, counts, qwen_templates, trace, trace_of_text, user

PLAIN = {"enable_thinking": False}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR").decode()
PDF = base64.b64encode(b"%PDF-1.4\n1 0 obj").decode()
NOTES = base64.b64encode("Größe: 4 m\r\n".encode()).decode()


def note(kind):
    return f"[{kind} left out: this model reads only text]"


def source(media_type, data):
    return {"type": "base64", "media_type": media_type, "data": data}


def called(name, arguments, result):
    """A call and its result, as a chat has them."""
    call = {"id": "a", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [assistant("", tool_calls=[call]), {"role": "tool", "tool_call_id": "a", "content": result}]


def used(name, content, *beside):
    """The same in Anthropic's form."""
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    return [assistant([{"type": "tool_use", "id": "a", "name": name, "input": {}}]), user([result, *beside])]


# An endpoint, the part of a user's message, and the text that it stands for.
PARTS = [
    (MESSAGES, {"type": "image", "source": source("image/png", PNG)}, note("image")),
    (MESSAGES, {"type": "document", "source": source("application/pdf", PDF)}, note("document")),
    (MESSAGES, {"type": "document", "source": {"type": "url", "url": "https://a.example/a.pdf"}}, note("document")),
    (MESSAGES, {"type": "document", "title": "T", "source": {"type": "text", "data": "abcd"}}, "[document]\nT\nabcd"),
    (MESSAGES, {"type": "document", "source": source("text/plain", NOTES)}, "[document]\nGröße: 4 m\n"),
    (
        MESSAGES,
        {"type": "search_result", "title": "T", "source": "s", "content": [{"type": "text", "text": "found"}]},
        "[search_result]\nT\ns\nfound",
    ),
    (MESSAGES, {"type": "container_upload", "file_id": "file_1"}, note("container_upload")),
    (MESSAGES, {"type": "hologram", "caption": "a cat"}, "[hologram]\na cat"),
    (CHAT, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}, note("image_url")),
    (CHAT, {"type": "input_audio", "input_audio": {"data": PNG, "format": "wav"}}, note("input_audio")),
    (CHAT, {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}, f"[file]\na.pdf\n{note('file')}"),
    (CHAT, {"type": "file", "file": {"file_data": f"data:text/plain;base64,{NOTES}"}}, "[file]\nGröße: 4 m\n"),
    (RESPONSES, {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}, note("input_image")),
    (RESPONSES, {"type": "input_file", "file_id": "file_1"}, note("input_file")),
    (RESPONSES, {"type": "input_text", "text": "cut \ud83d, \ude42 and 🙂"}, "cut \ufffd, \ufffd and 🙂"),
    (CHAT, {"type": "text", "text": "\ud83d\ud83d\\ud83d"}, "\ufffd\ufffd\\ud83d"),
    (MESSAGES, {"type": "text", "text": "\ud83d"}, "\ufffd"),
]
SEARCH = {"type": "web_search_result", "url": "u", "title": "Sky", "encrypted_content": "Eq0"}
# An endpoint, what follows the first question there, and the same as plain chat messages.
TURNS = [
    (
        MESSAGES,
        used("look", "seen", {"type": "document", "source": source("application/pdf", PDF)}),
        [*called("look", {}, "seen"), user(note("document"))],
    ),
    (
        MESSAGES,
        [
            assistant(
                [
                    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "sky"}},
                    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [SEARCH]},
                ]
            ),
            *HELLO,
        ],
        [assistant('[server_tool_use]\nweb_search\n{"q":"sky"}\n\n[web_search_tool_result]\nu\nSky'), *HELLO],
    ),
    (
        MESSAGES,
        [assistant([{"type": "compaction", "content": "So far: a."}]), user(["b", {"type": "tool_use"}])],
        [assistant("[compaction]\nSo far: a."), user(f"b\n\n{note('tool_use')}")],
    ),
    (
        RESPONSES,
        [{"type": "agent_message", "author": "scout", "content": [{"type": "input_text", "text": "Found it."}]}],
        [user("[from scout]\nFound it.")],
    ),
    (RESPONSES, [{"type": "compaction", "encrypted_content": "gAAA"}], [user(note("compaction"))]),
    (RESPONSES, [{"id": "msg_1"}], [user(note("block"))]),
    (
        RESPONSES,
        [
            {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "q"}},
            {"type": "tool_search_output", "call_id": "a", "tools": []},
        ],
        called("tool_search", {"query": "q"}, ""),
    ),
    (
        RESPONSES,
        [
            {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "a.py", "stderr": ""}]},
        ],
        [assistant('[shell_call]\n{"commands":["ls"]}'), {"role": "tool", "content": "[shell_call_output]\na.py"}],
    ),
    (
        RESPONSES,
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, assistant("So.")],
        [assistant("So.", reasoning_content="Hm.")],
    ),
    (
        CHAT,
        [
            assistant(None, function_call={"name": "f", "arguments": '{"a": "\\ud83d"}'}),
            {"role": "function", "content": "r"},
        ],
        called("f", {"a": "\ufffd"}, "r"),
    ),
    (
        CHAT,
        [assistant(None, refusal="No."), user("a") | {"images": [PNG]}],
        [assistant("No."), user(f"a\n{note('image')}")],
    ),
    (
        CHAT,
        [assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}])],
        [assistant("So.", reasoning_content="Hm.")],
    ),
]


def history(path, messages):
    return PLAIN | {"input" if path == RESPONSES else "messages": messages}


class Histories(TestCase):
    def test_a_block_gives_its_text_or_a_note(self):
        after = [assistant("Yes."), user("And?")]
        with serve() as server:
            for path, part, text in PARTS:
                expected = trace(server, CHAT, history(CHAT, [user(text), *after]))
                self.assertEqual(trace(server, path, history(path, [user([part]), *after])), expected, part)
            for path, items, plain in TURNS:
                expected = trace(server, CHAT, history(CHAT, HELLO + plain))
                self.assertEqual(trace(server, path, history(path, HELLO + items)), expected, items)
            self.assertEqual(server.log().count("a note in place of each image"), 1)

    def test_no_shape_of_history_is_refused_and_no_earlier_answer_is_cut(self):
        system, wrapped = {"role": "system", "content": "Be brief."}, user("<tool_response>\nr\n</tool_response>")
        shapes = [[system], [system, *called("look", {}, "seen")], [wrapped], [assistant("Hi.")], HELLO * 2]
        mentions = ["Close it with `</think>`, then answer.", "a\n</think>\n\nb", "a <think> b </think> c </think> d"]
        for file in [template("strict"), *qwen_templates("qwen3", "qwen3.6", "qwen3.8")]:
            with serve("--chat-template", file) as server:

                def size(messages):
                    return counts(CHAT, server.post(CHAT, {"messages": messages, "max_tokens": 1}))[0]

                for messages in shapes:
                    self.assertGreater(size(messages), 0)
                for answer in mentions:
                    sizes = [size([*HELLO, assistant(text), *HELLO]) for text in (answer, f"{code(3)}{answer}")]
                    self.assertGreater(sizes[1] - sizes[0], 20, (file.name, answer))

    def test_begun_reasoning_goes_on(self):
        head = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n"
        go_on = {"continue_final_message": True}
        cases = [
            (CHAT, go_on | {"messages": [*HELLO, assistant("", reasoning_content="import os")]}, "import os"),
            (CHAT, go_on | PLAIN | {"messages": [*HELLO, assistant("<think>\nimport os")]}, "import os"),
            (CHAT, {"messages": [*HELLO, assistant("<think>", prefix=True)]}, ""),
            (MESSAGES, {"messages": [*HELLO, assistant([{"type": "thinking", "thinking": "def f("}])]}, "def f("),
            (MESSAGES, {"messages": [*HELLO, assistant("<think>a</think>")]}, "a\n</think>\n\n"),
        ]
        for file in [template("xml"), *qwen_templates("qwen3", "qwen3.6")]:
            with serve("--chat-template", file) as server:
                for path, body, begun in cases:
                    length, text = trace_of_text(server, head + begun)
                    parts = ("", text) if "</think>" in begun else (text, "")
                    self.assertEqual(trace(server, path, body), (length, *parts), (file.name, body))

    def test_a_template_that_fails_names_no_folder(self):
        sources = ["{{ raise_exception('no') }}", "{% if", "constant", "{{ messages[0].content.nothing() }}"]
        original = (FIXTURES / "target-q4_k_m.gguf").read_bytes()
        start = original.index(b"tokenizer.chat_template") + len("tokenizer.chat_template") + 4
        length = int.from_bytes(original[start : start + 8], "little")
        for text in sources:
            with tempfile.TemporaryDirectory(prefix="private-") as folder:
                model = Path(shutil.copy(FIXTURES / "target-q4_k_m.gguf", Path(folder, "mine.gguf")))
                with model.open("r+b") as file:
                    file.seek(start + 8)
                    file.write(text.encode().ljust(length))
                with Server(BINARY, ["-m", model, "--budget", "0", "--device", "cpu", "--ctx", "64"]) as server:
                    status, document = server.exchange(CHAT, {"messages": HELLO})
            self.assertEqual(status, 400)
            self.assertTrue(document["error"]["message"].startswith("mine.gguf: "), document)


class Tools(TestCase):
    def test_a_hosted_tool_alone_is_refused(self):
        cases = [
            (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}),
            (MESSAGES, {"type": "code_execution_20250825", "name": "code_execution"}),
            (RESPONSES, {"type": "web_search"}),
            (CHAT, {"type": "web_search"}),
        ]
        with serve() as server:
            for path, tool in cases:
                status, document = server.exchange(path, history(path, HELLO) | {"tools": [tool], "max_tokens": 1})
                self.assertEqual(status, 400, tool)
                self.assertIn(tool["type"], document["error"]["message"])

    def test_a_tool_that_comes_late_can_be_called_and_leaves_the_cache_alone(self):
        finder, late = {"name": "find", "input_schema": {}}, {"name": "look", "input_schema": LOOK["parameters"]}
        late["defer_loading"] = True
        reference, start = {"type": "tool_reference", "tool_name": "look"}, [user(code(60))]
        function = {"type": "function", **LOOK}
        searched = [
            {"type": "tool_search_call", "call_id": "a", "arguments": {}},
            {"type": "tool_search_output", "call_id": "a", "tools": [function]},
        ]
        added = {"type": "additional_tools", "role": "developer", "tools": [function]}
        known = [{"type": "function", "name": "find"}]
        cases = [
            (MESSAGES, [finder], used("find", [reference]), [finder, late]),
            (MESSAGES, [finder, late], used("find", [reference, reference]), [late, finder]),
            (RESPONSES, known, searched, known),
            (RESPONSES, known, [assistant("Yes."), added], known),
        ]
        with serve(replies=[xml_call("look", all="true")]) as server:
            for path, first_tools, more, tools in cases:
                before = counts(path, server.post(path, history(path, start) | {"tools": first_tools}))[0]
                answer = server.post(path, history(path, start + more) | {"tools": tools})
                (call,), (length, cached, _) = answer["content" if path == MESSAGES else "output"], counts(path, answer)
                self.assertEqual(call.get("input") or json.loads(call["arguments"]), {"all": True})
                self.assertGreater(cached, before - 128, more)
                self.assertGreater(length - before, 50, "the tool's definition is in the prompt")
        with serve() as server:
            listed = trace(server, RESPONSES, history(RESPONSES, HELLO) | {"tools": [function]})
            self.assertEqual(trace(server, RESPONSES, history(RESPONSES, [added, *HELLO])), listed)

    def test_only_an_allowed_tool_is_called(self):
        names, empty = ["alpha", "beta", "gamma"], {"type": "object", "properties": {}, "additionalProperties": False}
        flat = [{"type": "function", "name": name, "parameters": empty} for name in names]
        nested = [{"type": "function", "function": tool} for tool in flat]
        with serve() as server:
            for index, name in enumerate(names):
                common = {"temperature": 1, "seed": index, "parallel_tool_calls": False, "max_tokens": 99}
                wish = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [nested[index]]}}
                answer = server.post(CHAT, history(CHAT, HELLO) | common | {"tools": nested, "tool_choice": wish})
                self.assertEqual(answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"], name)
                wish = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
                answer = server.post(
                    RESPONSES, history(RESPONSES, HELLO) | common | {"tools": flat, "tool_choice": wish}
                )
                self.assertEqual([item["name"] for item in answer["output"]], [name])
