"""OpenAI's Responses, in terms of its Chat Completions."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from lora_grpo.addons.agents.completions import Answer, ApiError, Body
from lora_grpo.data.tool_calls import Message

_TRANSLATED = ("input", "instructions", "previous_response_id", "tools", "tool_choice", "max_output_tokens", "text")
_IGNORED = ("reasoning", "include", "truncation", "max_tool_calls")


def history(body: Body, earlier: Mapping[str, list[Message]]) -> list[Message]:
    """A request's chat without its instructions. `earlier` has the episode's responses, each with its own history."""
    previous, items = body.get("previous_response_id"), body.get("input", [])
    if previous and previous not in earlier:
        raise ApiError(
            f"this episode has no response {previous}", "previous_response_id", "previous_response_not_found"
        )
    messages = list(earlier[previous]) if previous else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item["role"], "content": _content(item["content"])})
        elif kind == "function_call":  # it belongs to the turn before it, which may have had words too
            turn = messages.pop() if messages and messages[-1]["role"] == "assistant" else {"role": "assistant"}
            call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
            messages.append(turn | {"tool_calls": [*turn.get("tool_calls", ()), call]})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
        elif kind != "reasoning":
            raise ApiError(f"an item of the type {kind} is not supported", "input")
    return messages


def as_chat(body: Body, messages: list[Message]) -> Body:
    """The same request for Chat Completions, given its `history`."""
    chat = {name: value for name, value in body.items() if name not in (*_TRANSLATED, *_IGNORED)}
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    choice = body.get("tool_choice", "auto")
    return chat | {
        "messages": [*system, *messages],
        "tools": [{"type": tool.get("type"), "function": tool} for tool in body.get("tools", ())],
        "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
        "max_tokens": body.get("max_output_tokens"),
        "response_format": body.get("text", {}).get("format") or {"type": "text"},
    }


def response(answer: Answer, body: Body) -> Body:
    read, written = answer.prompt_tokens, answer.completion_tokens
    return {
        "id": response_id(answer),
        "object": "response",
        "created_at": int(time.time()),
        "model": body.get("model"),
        "status": "incomplete" if answer.is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut_off else None,
        "output": list(_items(answer)),
        "tools": body.get("tools", []),
        "tool_choice": body.get("tool_choice", "auto"),
        "parallel_tool_calls": body.get("parallel_tool_calls", True),
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }


def response_id(answer: Answer) -> str:
    return f"resp_{answer.number}"


def events(answer: Answer, body: Body) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_events(response(answer, body))):
        event = {"type": f"response.{kind}", "sequence_number": number} | fields
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _events(whole: Body) -> Iterator[tuple[str, Body]]:
    """Clients build a response up from these, so each item begins empty."""
    yield "created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        empty: Body = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            yield "function_call_arguments.done", at | {"name": item["name"], "arguments": item["arguments"]}
        elif item["type"] == "message":
            (part,), at = item["content"], at | {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _items(answer: Answer) -> Iterator[Body]:
    message, done = answer.message, {"status": "completed"}
    if answer.thought:
        thought = {"type": "reasoning_text", "text": answer.thought}
        yield {"type": "reasoning", "id": f"rs_{answer.number}", "summary": [], "content": [thought]}
    if message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        yield {"type": "message", "id": f"msg_{answer.number}", "role": "assistant", "content": [text]} | done
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]} | call["function"] | done


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [part | {"type": "image_url"} if part.get("type") == "input_image" else part for part in content]
