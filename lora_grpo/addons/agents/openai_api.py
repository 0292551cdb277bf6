"""OpenAI's two wire formats, Chat Completions and Responses: a JSON body to a `ChatRequest`, and an `Answer` back.

A request for a response is first rewritten as one for a chat completion, so there is one reader. A reply is sampled
whole before any of it is sent, so a stream has the events that clients expect, and one of them holds all of the text.

A `response_format` is shown to the model in the system message, and sampling is never constrained. A grammar would
make every reply parse, so the log-probs would not be the policy's, and it would have nothing to learn.
"""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lora_grpo.addons.agents.tree import Answer, ChatRequest, Tokens
from lora_grpo.data import messages as chats
from lora_grpo.data.chat import IMAGE
from lora_grpo.data.tool_calls import Schema
from lora_grpo.records import Message

Body = dict[str, Any]

_READ = """messages tools tool_choice parallel_tool_calls stop max_tokens max_completion_tokens stream stream_options
    response_format logprobs return_token_ids chat_template_kwargs"""
# The run's own sampling holds, and the others do not bear on a reply.
_IGNORED = """model temperature top_p top_k min_p seed reasoning_effort verbosity user safety_identifier metadata store
    service_tier prompt_cache_key prompt_cache_retention prompt_cache_options prediction"""
_ONLY = {"n": 1, "top_logprobs": 0, "logit_bias": {}, "modalities": ["text"], "background": False}
_ONLY |= {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
_ADVICE = {"n": "Make several calls instead.", "top_logprobs": "`logprobs` gives those of the sampled tokens."}
_NO_CACHE = {"cached_tokens": 0, "cache_write_tokens": 0}  # nothing is billed, but some clients require the counts
_MOST_STOPS, _LONGEST_STOP = 16, 128


class ApiError(Exception):
    """A request that gets an error. The run goes on."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        self.status, self.code = status, code
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}
        super().__init__(message)


# Chat Completions


def as_message(answer: Answer) -> Message:
    """The policy's turn as OpenAI sends it."""
    message: Message = {"role": "assistant", "content": answer.parsed.content}
    if answer.thought:
        message["reasoning_content"] = answer.thought
    if calls := answer.parsed.message.get("tool_calls"):
        # Mistral's templates want nine letters and digits.
        sent = [_as_sent(call, f"c{answer.number:04d}n{place:03d}") for place, call in enumerate(calls)]
        message |= {"content": answer.parsed.content or None, "tool_calls": sent}
    return message


def read_request(body: Body, template_kwargs: Body) -> ChatRequest:
    """`body` has no nulls at its top. A field that would change the reply, and is not honoured, is an error."""
    for name, value in body.items():
        if name not in (*_READ.split(), *_IGNORED.split()) and value != _ONLY.get(name):
            raise ApiError(f"{name} is not supported. {_ADVICE.get(name, '')}".strip(), name, "unsupported_parameter")
    if not body.get("chat_template_kwargs", {}).items() <= template_kwargs.items():
        message = f"chat_template_kwargs must be the run's own, {json.dumps(template_kwargs)} (--chat_template_kwargs)"
        raise ApiError(message, "chat_template_kwargs", "unsupported_parameter")
    messages, images = _messages(body.get("messages"))
    tools = [_tool(tool) for tool in body.get("tools", ())]
    choice, allowed = _tool_choice(body.get("tool_choice", "auto"), tools)
    limit = body.get("max_completion_tokens", body.get("max_tokens"))
    if limit is not None and not (type(limit) is int and limit > 0):
        raise ApiError("the limit on tokens must be a whole number above 0", "max_tokens")
    return ChatRequest(
        messages=_with_format(messages, body.get("response_format", {"type": "text"})),
        images=images,
        tools=tools,
        may_call=bool(tools) and choice != "none",
        must_call=_must_call(choice, tools),
        allowed_tools=allowed,
        only_one_call=body.get("parallel_tool_calls") is False,
        stop=_stop_texts(body.get("stop", [])),
        max_tokens=limit,
    )


def completion(answer: Answer, body: Body, tokens: Tokens | None) -> Body:
    """`tokens` are needed if the request asks for log-probs, or for ids as vLLM gives them."""
    choice = {"index": 0, "message": as_message(answer), "finish_reason": _finish_reason(answer), "logprobs": None}
    whole = {"id": f"chatcmpl-{answer.number}", "object": "chat.completion", "created": int(time.time())}
    if tokens and body.get("logprobs"):
        pairs = zip(tokens.texts, tokens.logprobs, strict=True)
        content: list[Body] = [
            {"token": text, "logprob": logprob, "bytes": None, "top_logprobs": []} for text, logprob in pairs
        ]
        choice["logprobs"] = {"content": content}
    if tokens and body.get("return_token_ids"):
        whole["prompt_token_ids"], choice["token_ids"] = tokens.prompt_ids, tokens.ids
    return whole | {"model": body.get("model"), "choices": [choice], "usage": _usage(answer)}


def chunks(whole: Body, body: Body) -> Iterator[str]:
    """The events of a streamed completion."""
    head, choice = whole | {"object": "chat.completion.chunk", "usage": None}, dict(whole["choices"][0])
    delta = choice.pop("message")
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    events: list[Body] = [
        {"choices": [{"index": 0, "delta": {"role": delta.pop("role")}, "finish_reason": None}]},
        {"choices": [choice | {"delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        {"choices": [], "usage": whole["usage"]},
    ]
    wants_usage = isinstance(options := body.get("stream_options"), dict) and options.get("include_usage")
    for event in events if wants_usage else events[:-1]:
        yield f"data: {json.dumps(head | event)}\n\n"
    yield "data: [DONE]\n\n"


def model(name: str) -> Body:
    return {"id": name, "object": "model", "created": 0, "owned_by": "lora-grpo"}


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


def _with_format(messages: list[Message], wanted: Body) -> list[Message]:
    """The format stands at the head of the chat, so that a later request with the same one extends this path."""
    if wanted["type"] == "text":
        return messages
    if wanted["type"] not in ("json_object", "json_schema"):
        raise ApiError("response_format must be of the type text, json_object or json_schema", "response_format")
    text = "Give your final answer as JSON, with no other text."
    if wanted["type"] == "json_schema":
        about = wanted["json_schema"]
        text += f" It must fit this schema:\n{json.dumps(about.get('schema') or {}, ensure_ascii=False)}"
        if about.get("description"):
            text += f"\n{about['description']}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _tool(tool: Body) -> Schema:
    if tool.get("type") != "function":
        raise ApiError(f"a tool of the type {tool.get('type')} is not supported, only function", "tools")
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not (isinstance(function["name"], str) and isinstance(parameters.get("properties", {}), dict)):
        raise ApiError("a tool needs a name, and a JSON schema as its parameters", "tools")
    shown = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": shown}


def _tool_choice(choice: Any, tools: Sequence[Schema]) -> tuple[Any, list[str] | None]:
    """`allowed_tools` as a plain choice, and the names that it allows. The model is still shown all tools."""
    if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
        return choice, None
    allowed = choice.get("allowed_tools", choice)  # the Responses API nests one level less
    names = [tool.get("function", tool)["name"] for tool in allowed["tools"]]
    if not set(names) <= {tool["function"]["name"] for tool in tools}:
        raise ApiError("allowed_tools must be among the request's tools", "tool_choice")
    if allowed["mode"] == "required" and len(names) == 1:
        return {"function": {"name": names[0]}}, names
    return allowed["mode"], names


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


def _finish_reason(answer: Answer) -> str:
    if answer.is_cut_off:
        return "length"
    return "tool_calls" if answer.parsed.calls else "stop"


def _usage(answer: Answer) -> Body:
    read, written = answer.prompt_tokens, answer.completion_tokens
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return counts | {"prompt_tokens_details": _NO_CACHE}


# Responses, in terms of Chat Completions

_TRANSLATED = ("input", "instructions", "previous_response_id", "tools", "tool_choice", "max_output_tokens", "text")
_NOT_TRANSLATED = ("reasoning", "include", "truncation", "max_tool_calls")


def read_history(body: Body, earlier: Mapping[str, list[Message]]) -> list[Message]:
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
    """The same request for Chat Completions, given its history."""
    chat = {name: value for name, value in body.items() if name not in (*_TRANSLATED, *_NOT_TRANSLATED)}
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    choice, wanted = body.get("tool_choice", "auto"), body.get("text", {}).get("format") or {"type": "text"}
    return chat | {
        "messages": [*system, *messages],
        "tools": [{"type": tool.get("type"), "function": tool} for tool in body.get("tools", ())],
        "tool_choice": choice | {"function": choice} if isinstance(choice, dict) else choice,
        "max_tokens": body.get("max_output_tokens"),
        "response_format": {"type": wanted["type"], "json_schema": wanted},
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
            "input_tokens_details": _NO_CACHE,
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }


def response_id(answer: Answer) -> str:
    return f"resp_{answer.number}"


def events(whole: Body) -> Iterator[str]:
    """The events of a streamed response."""
    for number, (kind, fields) in enumerate(_events(whole)):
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
    message, done = as_message(answer), {"status": "completed"}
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
