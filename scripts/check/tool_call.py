"""Have a real model call a tool through the `openai` package and use its result, with nothing scripted or enforced.

usage: python3 -m scripts.check.tool_call DRAFTREE [FLAGS FOR SERVE]

The model is smollm3-3b unless the flags name another.
"""

import json
import sys
from typing import Any

import openai

from scripts.harness.server import Server

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "The temperature in a city now", "parameters": PARAMETERS}
# No model could guess it.
DEGREES = 37


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    messages: list[Any] = [{"role": "user", "content": "How warm is it in Oslo right now?"}]
    request: dict[str, Any] = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": TOOL}]}
    request |= {"reasoning_effort": "none", "temperature": 0, "max_tokens": 80}
    with Server(sys.argv[1], ["-m", "smollm3-3b", "--ctx", "1024", *sys.argv[2:]]) as server:
        completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=None).chat.completions
        asked = completions.create(**request).choices[0].message
        print(asked.model_dump(exclude_none=True))
        if [json.loads(call.function.arguments) for call in asked.tool_calls or []] != [{"city": "Oslo"}]:
            sys.exit("the model did not make the call")
        result = json.dumps({"celsius": DEGREES})
        messages += [asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": result}]
        text = "".join(chunk.choices[0].delta.content or "" for chunk in completions.create(**request, stream=True))
        print(text, server.log(), sep="\n")
    sys.exit(0 if str(DEGREES) in text else "the model did not use the result")


if __name__ == "__main__":
    main()
