"""Ways to learn what prompt a request gave, which no endpoint tells."""

import os
from pathlib import Path

from .harness import BODIES, CHAT, COMPLETIONS, MESSAGES, RESPONSES

# The smallest request to each endpoint, with no limit.
ASKED = {path: {key: value for key, value in body.items() if "max" not in key} for path, body in BODIES.items()}
TEMPLATED = [CHAT, RESPONSES, MESSAGES]
SAMPLED = {"temperature": 1, "seed": 3, "max_tokens": 10, "ignore_eos": True}
THOUGHTS = ("thinking", "reasoning_text")


def qwen_templates(*names):
    """Those of Qwen's own templates that are at hand."""
    folder = os.environ.get("DRAFTREE_TEST_TEMPLATES")
    return [Path(folder, f"{name}.jinja") for name in names if folder]


def said(path, answer):
    """The reasoning and the text of an answer."""
    if path == COMPLETIONS:
        return "", answer["choices"][0]["text"]
    if path == CHAT:
        message = answer["choices"][0]["message"]
        return message.get("reasoning_content", ""), message["content"]
    parts = answer["content"] if path == MESSAGES else [part for item in answer["output"] for part in item["content"]]
    reasoning = "".join(part.get("thinking", part.get("text")) for part in parts if part["type"] in THOUGHTS)
    return reasoning, "".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))


def counts(path, answer):
    """The tokens of the prompt, those of them that were cached, and the new ones."""
    usage = answer["usage"]
    if path == MESSAGES:
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached, usage["output_tokens"]
    given, made = ("input", "output") if path == RESPONSES else ("prompt", "completion")
    return usage[f"{given}_tokens"], usage[f"{given}_tokens_details"]["cached_tokens"], usage[f"{made}_tokens"]


def trace(server, path, body):
    """The prompt's length and a sampled answer. Requests that agree in both have had the same prompt and settings."""
    answer = server.post(path, SAMPLED | body)
    return counts(path, answer)[0], *(text.strip() for text in said(path, answer))


def trace_of_text(server, prompt, **fields):
    """The prompt's length and the answer, for a prompt that is spelled out."""
    length, _, text = trace(server, COMPLETIONS, {"prompt": prompt, **fields})
    return length, text


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}
