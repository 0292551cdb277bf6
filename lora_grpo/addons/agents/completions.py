"""OpenAI's Chat Completions: a request as an `ChatRequest`, and an `Answer` as a completion or as its chunks."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lora_grpo.data import messages as chats
from lora_grpo.data.chat import IMAGE
from lora_grpo.data.tool_calls import Message, ParsedMessage, Schema

Body = dict[str, Any]

_READ = "messages tools tool_choice parallel_tool_calls stop max_tokens max_completion_tokens stream stream_options"
# The run's own sampling holds, and the others do not bear on a reply.
_IGNORED = """model temperature top_p top_k min_p seed reasoning_effort verbosity user safety_identifier metadata store
    service_tier prompt_cache_key prompt_cache_retention prediction"""
_ONLY = {"n": 1, "logprobs": False, "top_logprobs": 0, "logit_bias": {}, "modalities": ["text"]}
_ONLY |= {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "response_format": {"type": "text"}}
_ADVICE = {
    "n": "Make several calls instead.",
    "response_format": "Sampling is never constrained, so ask for the format in the prompt.",
    "chat_template_kwargs": "Give the run --chat_template_kwargs instead.",
}
_MOST_STOPS, _LONGEST_STOP = 16, 128


class ApiError(Exception):
    """A request that gets an error. The run goes on."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        self.status, self.code = status, code
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}
        super().__init__(message)


@dataclass
class ChatRequest:
    messages: list[Message]  # as chat templates read them
    images: list[str]  # data: URLs
    tools: list[Schema]
    may_call: bool
    must_call: str | None  # a tool's name, or "" for any
    only_one_call: bool
    stop: tuple[str, ...]
    max_tokens: int | None


@dataclass
class Answer:
    number: int  # within the episode. Ids are made from it, since an agent may quote them to the model
    said: ParsedMessage  # without its thinking, and without the calls that do not parse
    thought: str
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.said.content}
        if self.thought:
            message["reasoning_content"] = self.thought
        if calls := self.said.message.get("tool_calls"):
            # Mistral's templates want nine letters and digits.
            sent = [_as_sent(call, f"c{self.number:04d}n{place:03d}") for place, call in enumerate(calls)]
            message |= {"content": self.said.content or None, "tool_calls": sent}
        return message


def read(body: Body) -> ChatRequest:
    """`body` has no nulls at its top."""
    for name, value in body.items():
        if name not in (*_READ.split(), *_IGNORED.split()) and value != _ONLY.get(name):
            raise ApiError(f"{name} is not supported. {_ADVICE.get(name, '')}".strip(), name, "unsupported_parameter")
    messages, images = _messages(body.get("messages"))
    tools = [_tool(tool) for tool in body.get("tools", ())]
    choice = body.get("tool_choice", "auto")
    limit = body.get("max_completion_tokens", body.get("max_tokens"))
    if limit is not None and not (type(limit) is int and limit > 0):
        raise ApiError("the limit on tokens must be a whole number above 0", "max_tokens")
    return ChatRequest(
        messages=messages,
        images=images,
        tools=tools,
        may_call=bool(tools) and choice != "none",
        must_call=_must_call(choice, tools),
        only_one_call=body.get("parallel_tool_calls") is False,
        stop=_stop_texts(body.get("stop", [])),
        max_tokens=limit,
    )


def completion(answer: Answer, body: Body) -> Body:
    choice = {"index": 0, "message": answer.message, "finish_reason": _finish_reason(answer), "logprobs": None}
    return _head(answer, body, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def chunks(answer: Answer, body: Body) -> Iterator[str]:
    """The events of a stream. A reply is sampled whole, so one of them holds all of it."""
    head, delta = _head(answer, body, "chat.completion.chunk"), answer.message
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    events: list[Body] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(answer)}]},
        {"choices": [], "usage": _usage(answer)},
    ]
    wants_usage = isinstance(options := body.get("stream_options"), dict) and options.get("include_usage")
    for event in events if wants_usage else events[:-1]:
        yield f"data: {json.dumps(head | event)}\n\n"
    yield "data: [DONE]\n\n"


def as_sent(messages: Sequence[Message], images: Sequence[str]) -> list[Message]:
    """A row's prompt as a client sends it. `images` are data: URLs."""
    sent, unplaced, unanswered = [], list(images), []
    for number, message in enumerate(messages):
        message = dict(message)
        if calls := message.get("tool_calls"):
            calls = [_as_sent(call, f"r{number:04d}n{place:03d}") for place, call in enumerate(calls)]
            message["tool_calls"], unanswered = calls, [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        if unplaced and IMAGE in message["content"]:
            first, *texts = message["content"].split(IMAGE, len(unplaced))
            parts: list[Body] = [{"type": "text", "text": first}]
            for text in texts:
                parts += [{"type": "image_url", "image_url": {"url": unplaced.pop(0)}}, {"type": "text", "text": text}]
            message["content"] = [part for part in parts if part.get("text") != ""]
        sent.append(message)
    return sent


def _as_sent(call: Body, call_id: str) -> Body:
    name, arguments = call["function"]["name"], call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call.get("id") or call_id, "type": "function", "function": {"name": name, "arguments": text}}


def _messages(sent: Any) -> tuple[list[Message], list[str]]:
    if not (sent and isinstance(sent, list) and chats.is_chat(sent)):
        raise ApiError("messages must be a list of objects with a role and a content", "messages")
    chat = chats.read(sent)
    names: dict[str | None, str] = {}
    for message in chat.messages:  # some templates write a result under its tool's name, which clients leave out
        names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message.setdefault("name", names.get(message.get("tool_call_id"), "unknown"))
    images: list[Any] = [image.get("url") if isinstance(image, dict) else image for image in chat.images]
    if not all(isinstance(image, str) and image.startswith("data:") for image in images):
        raise ApiError("an image must be a data: URL, since nothing is downloaded or read from a file", "messages")
    if images and len(images) != sum(message["content"].count(IMAGE) for message in chat.messages):
        raise ApiError(f"a chat with images cannot hold the text {IMAGE}", "messages")
    return chat.messages, images


def _tool(tool: Body) -> Schema:
    if tool.get("type") != "function":
        raise ApiError(f"a tool of the type {tool.get('type')} is not supported, only function", "tools")
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not (isinstance(function["name"], str) and isinstance(parameters.get("properties", {}), dict)):
        raise ApiError("a tool needs a name, and a JSON schema as its parameters", "tools")
    shown = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": shown}


def _must_call(choice: Any, tools: Sequence[Schema]) -> str | None:
    if choice in ("auto", "none"):
        return None
    if choice == "required" and tools:
        return ""
    name = choice.get("function", {}).get("name") if isinstance(choice, dict) else None
    if name not in [tool["function"]["name"] for tool in tools]:
        raise ApiError(
            "tool_choice must be auto or none, or else required or one of the request's tools", "tool_choice"
        )
    return name


def _stop_texts(stop: Any) -> tuple[str, ...]:
    texts = stop if isinstance(stop, list) else [stop]
    if len(texts) > _MOST_STOPS or not all(isinstance(text, str) and len(text) <= _LONGEST_STOP for text in texts):
        raise ApiError(f"stop takes up to {_MOST_STOPS} texts of up to {_LONGEST_STOP} characters", "stop")
    return tuple(filter(None, texts))


def _head(answer: Answer, body: Body, kind: str) -> Body:
    return {"id": f"chatcmpl-{answer.number}", "object": kind, "created": int(time.time()), "model": body.get("model")}


def _finish_reason(answer: Answer) -> str:
    if answer.is_cut_off:
        return "length"
    return "tool_calls" if answer.said.calls else "stop"


def _usage(answer: Answer) -> Body:
    read, written = answer.prompt_tokens, answer.completion_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
