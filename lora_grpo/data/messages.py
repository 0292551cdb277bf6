"""Chats as data sets store them (OpenAI's shape, ShareGPT's, or plain text) to the shape that templates read."""

from dataclasses import dataclass, field
from typing import Any

from lora_grpo.data import cells
from lora_grpo.data.chat import CUT, IMAGE, Message

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_KEPT_FIELDS = ("name", "tool_call_id", "reasoning_content", "thinking")


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)  # contents are text, with a mark where an image stands
    images: list[Any] = field(default_factory=list)  # those given inside the messages
    is_chat: bool = False  # the data held messages, not a string


def is_chat(value: Any) -> bool:
    """Whether a cell holds messages, as a list or as its text."""
    turns = cells.parsed(value)
    if not isinstance(turns, list):
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in map(cells.parsed, turns))


def ends_in_reply(value: Any) -> bool:
    turns = cells.parsed(value)
    return bool(is_chat(turns) and turns) and _ROLES.get(_role(cells.parsed(turns[-1]))) == "assistant"


def read(value: Any) -> Conversation:
    """A cell as a chat. Plain text is one message of the user."""
    if is_chat(value):
        conversation = Conversation(is_chat=True)
        for turn in cells.parsed(value):
            conversation.messages.append(_message(cells.parsed(turn), conversation.images))
        return conversation
    if value is None or isinstance(value, str | int | float):
        return Conversation([{"role": "user", "content": cells.as_text(value)}])
    raise ValueError("a prompt must be text, or a list of messages with a role and a content")


def tool_schemas(value: Any) -> list[dict[str, Any]]:
    """A row's tools, as transformers takes them; none if the value is something else that goes by that name."""
    listed = cells.parsed(value)
    tools = [cells.parsed(tool) for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) and ("function" in tool or "name" in tool) for tool in tools):
        return []
    return [_as_function(tool, "parameters") for tool in tools]


def _role(turn: dict[str, Any]) -> str:
    return str(turn.get("role", turn.get("from"))).strip().lower()


def _message(turn: dict[str, Any], images: list[Any]) -> Message:
    """One turn in transformers' shape. The images that it holds are added to `images`."""
    role = _role(turn)
    if role not in _ROLES:
        given = turn.get("role", turn.get("from"))
        raise ValueError(f"a message has the unknown role {given!r}: use system, user, assistant or tool")
    content, calls = turn.get("content", turn.get("value")), cells.parsed(turn.get("tool_calls"))
    if role == "function_call":  # ShareGPT's call is its text
        content, calls = "", cells.parsed(content)
    elif turn.get("function_call"):
        calls = cells.parsed(turn["function_call"])

    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        is_result = role == "tool" and not all("type" in part for part in content)  # a result may be any JSON
        content = content if is_result else _joined(content, images)
    message: Message = {"role": _ROLES[role], "content": cells.as_text(content)}
    message |= {key: turn[key] for key in _KEPT_FIELDS if turn.get(key)}
    if turn.get("weight") == 0:  # as in OpenAI's files for fine-tuning: a turn that is not to be learned
        message["weight"] = 0
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _joined(parts: list[dict[str, Any]], images: list[Any]) -> str:
    """The parts as one text. The images that they hold are added to `images`."""
    has_images = any(part.get("type") in ("image", "image_url") for part in parts)
    text = ""
    for part in parts:
        if part.get("type") in ("image", "image_url"):
            text += IMAGE
            if image := part.get("image") or part.get("path") or part.get("url") or part.get("image_url"):
                images.append(image)
        elif not isinstance(part.get("text"), str):
            raise ValueError(f"a message has a part of the type {part.get('type')!r}: only text and images are read")
        elif has_images:  # the images have their places, so a mark in the text is text
            text += part["text"].replace(IMAGE, IMAGE[0] + CUT + IMAGE[1:])
        else:
            text += part["text"]
    return text


def _call(call: Any) -> dict[str, Any]:
    call = cells.parsed(call)
    if not (isinstance(call, dict) and ("function" in call or "name" in call)):
        raise ValueError("a tool call must be an object with a name and arguments")
    return _as_function(call, "arguments")


def _as_function(item: dict[str, Any], nested: str) -> dict[str, Any]:
    """`{"type": "function", "function": ...}`, with its `nested` field an object: OpenAI stores that as text."""
    if "function" not in item:
        item = {"function": item}
    function = dict(cells.parsed(item["function"]))
    if nested in function:
        function[nested] = {} if function[nested] in ("", "{}") else cells.parsed(function[nested])
    return {"type": "function"} | item | {"function": function}
