#!/usr/bin/env python3
"""Write the first inputs of the targets `request` and `reply` into fuzz/corpus. It needs `jsonschema`."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from scripts.harness.strict_tools import SCHEMAS

CORPUS = Path(__file__).resolve().parent / "corpus"
SCHEMA = {
    "properties": {"s": {"type": "string", "maxLength": 9}, "e": {"$ref": "#/$defs/e"}, "n": {"type": "integer"}},
    "required": ["s"],
    "$defs": {"e": {"enum": ["a", 1]}},
}
FUNCTION = {"name": "f", "description": "d", "strict": True}
COMMON = {"temperature": 0.5, "top_k": -1, "seed": 1, "stream": True, "chat_template_kwargs": {"enable_thinking": True}}
TEXT = {"type": "text", "text": "a"}
REQUESTS: dict[str, dict[str, object]] = {
    "chat": {
        "messages": [
            {"role": "developer", "content": [TEXT]},
            {"role": "assistant", "reasoning": "r", "tool_calls": [{"id": "1", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url"}]},
        ],
        "tools": [{"type": "function", "function": {**FUNCTION, "parameters": SCHEMA}}],
        "tool_choice": {"function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "stream_options": {"include_usage": True},
        "top_logprobs": 2,
    },
    "completions": {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1, "max_tokens": 0, "n": 2, "stop": ["a"]},
    "responses": {
        "instructions": "i",
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "content": [TEXT]},
            {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "x"},
            {"type": "function_call_output", "call_id": "1", "output": "o"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA}]},
            {"type": "custom", "name": "c", "format": {"definition": "g"}},
        ],
        "text": {"format": {"type": "json_object"}},
        "reasoning": {"effort": "low"},
    },
    "messages": {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: 1\n"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "t"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}, TEXT]},
        ],
        "tools": [{**FUNCTION, "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "output_config": {"effort": "max", "format": {"schema": SCHEMA}},
    },
}
CALL = '{"name": "f", "arguments": {"s": "é\\n\\u00e9", "n": -1.5e3, "o": {"a": [true, null]}}}'
VALUES = "<parameter=s>\n a\n\n</parameter>\n<parameter=n>\nNone\n</parameter>\n<parameter=o>\n{}\n</parameter>\n"
REPLIES = {
    "xml": f"<think>\nr\n</think>\n\nt\n<tool_call>\n<function=f>\n{VALUES}</function>\n</tool_call>",
    "json": f'<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"arguments": "{{}}", "name": "g"}}</tool_call> t',
    "list": f"<|tool_call|>[{CALL}, {CALL}]",
}


def main() -> None:
    seeds = {f"request/{name}": json.dumps(COMMON | body) for name, body in REQUESTS.items()}
    for name, schema in SCHEMAS.items():
        question = {"messages": [{"role": "user", "content": "a"}], "reasoning_effort": "none"}
        tools = [{"type": "function", "function": {**FUNCTION, "parameters": schema}}]
        seeds[f"request/tool-{name}"] = json.dumps(question | {"tools": tools, "tool_choice": "required"})
        answer = {"type": "json_schema", "json_schema": {"schema": schema}}
        seeds[f"request/answer-{name}"] = json.dumps(question | {"response_format": answer})
    # A reply's first byte holds the options of its run.
    seeds |= {f"reply/{name}-{n}": chr(n << 2) + text for name, text in REPLIES.items() for n in range(8)}
    for name, text in seeds.items():
        (CORPUS / name).parent.mkdir(parents=True, exist_ok=True)
        (CORPUS / name).write_text(text)


if __name__ == "__main__":
    main()
