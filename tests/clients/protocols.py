"""One conversation through each protocol's official client, whole or streamed, with the answers in one form.

The clients check every answer against their types. What they return goes back into the history as it is.
"""

import json
import ssl
from dataclasses import dataclass, field
from functools import cache

import anthropic
import openai

# Loading the system's certificates takes longer than a test, and nothing here uses TLS.
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, object]] = field(default_factory=list)
    # One of stop, length and tool_calls.
    finish: str = "stop"
    # The prompt's tokens, those of them that were cached, and the new ones.
    prompt: int = field(default=0, compare=False)
    cached: int = field(default=0, compare=False)
    generated: int = field(default=0, compare=False)
    call_ids: list[str] = field(default_factory=list, compare=False)


@cache
def transport(package):
    return package.DefaultHttpxClient(verify=NO_TLS, trust_env=False)


def openai_client(server, key="none"):
    options = {"max_retries": 0, "http_client": transport(openai), "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **options)


def anthropic_client(server, key="none"):
    options = {"max_retries": 0, "http_client": transport(anthropic), "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, api_key=key, **options)


class Conversation:
    def __init__(self, server, streamed):
        self.server, self.streamed, self.history = server, streamed, []

    def __repr__(self):
        return f"{type(self).__name__}, {'streamed' if self.streamed else 'whole'}"

    def say(self, text, role="user"):
        self.history.append({"role": role, "content": text})
        return self

    def ask(self, tools=(), choice=None, single=False, schema=None, think=False, limit=200, strict=False, **extra):
        """`choice` is auto, none, required or a tool's name. `extra` goes into the body as it is."""
        request = self.request(tools, choice, single, schema, think, limit, strict)
        request = {key: value for key, value in request.items() if value is not None}
        return self.send({"model": "any", "extra_body": extra, **request})


class Chat(Conversation):
    def request(self, tools, choice, single, schema, think, limit, strict):
        named = {"type": "function", "function": {"name": choice}}
        return {
            "messages": self.history,
            "tools": [{"type": "function", "function": tool | {"strict": strict}} for tool in tools],
            "tool_choice": choice if choice in (None, "auto", "none", "required") else named,
            "parallel_tool_calls": not single,
            "response_format": schema and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            "reasoning_effort": "high" if think else "none",
            "max_completion_tokens": limit,
        }

    def send(self, request):
        completions = openai_client(self.server).chat.completions
        if self.streamed:
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                try:
                    answer = stream.get_final_completion()
                except openai.LengthFinishReasonError:
                    answer = stream.until_done().current_completion_snapshot
        else:
            answer = completions.create(**request)
        (choice,), usage = answer.choices, answer.usage
        self.history.append(choice.message.model_dump(exclude_none=True))
        assert choice.message.role == "assistant"
        calls = choice.message.tool_calls or []
        # A stream cannot take back the start of a cut call, so there it must not parse.
        calls = [call for call in calls if not self.streamed or is_json(call.function.arguments)]
        return Reply(
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", ""),
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            [call.id for call in calls],
        )

    def report(self, results):
        self.history += [{"role": "tool", "tool_call_id": call, "content": text} for call, text in results]
        return self


class Responses(Conversation):
    def request(self, tools, choice, single, schema, think, limit, strict):
        named = {"type": "function", "name": choice}
        return {
            "input": self.history,
            "tools": [{"type": "function", "strict": strict, **tool} for tool in tools],
            "tool_choice": choice if choice in (None, "auto", "none", "required") else named,
            "parallel_tool_calls": not single,
            "text": schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
            "reasoning": {"effort": "high" if think else "none"},
            "max_output_tokens": limit,
        }

    def send(self, request):
        responses = openai_client(self.server).responses
        if self.streamed:
            with responses.stream(**request) as stream:
                answer = self.check_events(list(stream))
        else:
            answer = responses.create(**request)
        self.history += [item.model_dump(exclude_none=True) for item in answer.output]
        calls, usage = [item for item in answer.output if item.type == "function_call"], answer.usage
        return Reply(
            answer.output_text,
            "".join(part.text for item in answer.output if item.type == "reasoning" for part in item.content),
            [(call.name, json.loads(call.arguments)) for call in calls],
            {"incomplete": "length", "completed": "tool_calls" if calls else "stop"}[answer.status],
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
            [call.call_id for call in calls],
        )

    @staticmethod
    def check_events(events):
        """The deltas must add up to the items that are done, and those must be the last event's."""
        assert [event.sequence_number for event in events] == list(range(len(events)))
        answer, done = events[-1].response, [event.item for event in events if event.type.endswith("item.done")]
        assert events[-1].type == f"response.{answer.status}"
        assert [item.id for item in done] == [item.id for item in answer.output]
        for item in done + answer.output:
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return answer

    def report(self, results):
        self.history += [{"type": "function_call_output", "call_id": call, "output": text} for call, text in results]
        return self


class Messages(Conversation):
    def request(self, tools, choice, single, schema, think, limit, strict):
        kinds = {None: "auto", "auto": "auto", "none": "none", "required": "any"}
        wish = {"type": kinds[choice]} if choice in kinds else {"type": "tool", "name": choice}
        return {
            "messages": self.history,
            "tools": [{"name": tool["name"], "input_schema": tool["parameters"], "strict": strict} for tool in tools],
            "tool_choice": wish | {"disable_parallel_tool_use": single},
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "thinking": {"type": "adaptive"} if think else None,
            "max_tokens": limit,
        }

    def send(self, request):
        messages, cut = anthropic_client(self.server).messages, set()
        if self.streamed:
            with messages.stream(**request) as stream:
                arguments = {}
                for event in stream:
                    if event.type == "content_block_start" and event.content_block.type == "tool_use":
                        arguments[event.index] = ""
                    elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                        arguments[event.index] += event.delta.partial_json
                answer, cut = stream.get_final_message(), {at for at, text in arguments.items() if not is_json(text)}
        else:
            answer = messages.create(**request)
        blocks, usage = [block for at, block in enumerate(answer.content) if at not in cut], answer.usage
        self.history.append({"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in blocks]})
        calls = [block for block in blocks if block.type == "tool_use"]
        return Reply(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[answer.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
            [call.id for call in calls],
        )

    def report(self, results):
        return self.say([{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in results])


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def each_way(server):
    """A new conversation for each protocol, whole and streamed."""
    return [kind(server, streamed) for kind in (Chat, Responses, Messages) for streamed in (False, True)]
