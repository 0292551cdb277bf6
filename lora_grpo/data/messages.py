"""Chats as data sets store them, and as clients send them, to the one form that the renderer reads.

That form is transformers': a role, text as the content, `tool_calls` with objects as arguments, and thinking as
`reasoning_content`. A turn that is not to be learned has `"weight": 0`. The layouts of OpenAI, ShareGPT, TRL,
LLaMA-Factory, ms-swift, axolotl and slime differ from it mostly in names, which the tables below list.

What cannot be read is a ValueError. What can, but may have meant something to another trainer's loss, is a `doubt`.
Only a warm-up stops at that, since RL learns no stored turn.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from lora_grpo.data import cells
from lora_grpo.data.chat import CUT, IMAGE, THOUGHT_NAMES
from lora_grpo.data.repairs import THOUGHT
from lora_grpo.records import Message

_CALL_ROLES = ("function_call", "tool_call")  # the content of such a turn is its call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "tool_response", "function_response"), "tool"),
}
_IMAGE_PARTS = ("image", "image_url")
_CONTENTS = ("content", "value", "tool_calls", "function_call", "refusal")
# The fields that say whether a turn is learned.
MARKS = ("weight", "loss", "train", "training", "trainable", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_KNOWN = {"role", "from", "name", "tool_call_id", "type", "text", *_CONTENTS, *THOUGHT_NAMES}
_MAY_MATTER = re.compile(
    r"loss|mask|weight|train|learn|label|skip|ignore|think|thought|analysis|rationale|(?<!finish_)(?<!stop_)reason"
    r"|channel|recipient|prefix|tools|functions|calls|tool_responses|image|audio|video|document",
    re.IGNORECASE,
)
_RATINGS = ("toxic", "redacted")  # WildChat's switches, which are no marks
_WRAPPED = re.compile(r"\s*<tool_response>(.*?)</tool_response>\s*", re.DOTALL)


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)  # contents are text, with a mark where an image stands
    images: list[Any] = field(default_factory=list)  # those given inside the messages
    is_chat: bool = False  # the data held messages, not a string
    doubt: str = ""  # a field that may bear on what is learned, and is not honoured


def is_chat(value: Any) -> bool:
    """Whether a cell holds messages, as a list or as its text."""
    return _turns(value) is not None


def is_reply(value: Any) -> bool:
    """Whether a cell holds the assistant's messages. Other JSON is a reply as it stands, even if it speaks of roles."""
    turns = _turns([value] if isinstance(value, dict) else value) or ()
    return any(_ROLES.get(_role(turn)) == "assistant" and _has_content(turn) for turn in turns)


def ends_in_reply(value: Any) -> bool:
    turns = _turns(value)
    return bool(turns and _ROLES.get(_role(turns[-1])) == "assistant")


def read(value: Any) -> Conversation:
    """A cell as a chat. Plain text is one message of the user."""
    if (turns := _turns(value)) is not None:
        conversation = Conversation(is_chat=True)
        for turn in turns:
            _append(conversation, _message(turn, conversation))
        return conversation
    if value is None or isinstance(value, str | int | float):
        return Conversation([{"role": "user", "content": cells.as_text(value)}])
    raise ValueError("a prompt must be text, or a list of messages with a role and a content")


def history(value: Any) -> Conversation:
    """Alpaca's earlier turns: pairs of a question and its answer. Empty if the value only goes by that name."""
    pairs = cells.parsed(value)
    if isinstance(pairs, list) and all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        return read([{"human": question, "assistant": answer} for question, answer in pairs])
    return read(value) if is_reply(value) and is_chat(value) else Conversation()


def tool_schemas(value: Any) -> list[dict[str, Any]]:
    """A row's tools, as transformers takes them; none if the value is something else that goes by that name."""
    listed = cells.parsed(value)
    tools = [cells.parsed(tool) for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) and ("function" in tool or "name" in tool) for tool in tools):
        return []
    return [_as_function(tool, "parameters") for tool in tools]


def as_switch(value: Any) -> bool | None:
    """A mark as a file may spell it. None if it says more than yes or no, as a weight of 0.5 does."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(str(value).lower())


def unwrapped(messages: list[Message]) -> list[Message]:
    """Without the tags that Hermes' data has around each result, for a template that writes them itself."""
    chat = []
    for message in messages:
        if message["role"] == "tool" and message["content"] and not _WRAPPED.sub("", message["content"]):
            chat += [message | {"content": result.strip()} for result in _WRAPPED.findall(message["content"])]
        else:
            chat.append(message)
    return chat


def _turns(value: Any) -> list[dict[str, Any]] | None:
    """None if the value is no chat."""
    listed = cells.parsed(value)
    if not isinstance(listed, list):
        return None
    turns = []
    for turn in map(cells.parsed, listed):
        if not isinstance(turn, dict):
            return None
        if "role" in turn or "from" in turn:
            turns.append(turn)
        elif turn.keys() == {"human", "assistant"}:  # ms-swift's pair
            turns += [{"role": role, "content": turn[role]} for role in ("human", "assistant")]
        else:
            return None
    is_other_json = isinstance(value, str) and turns and not any(map(_has_content, turns))
    return None if is_other_json else turns


def _has_content(turn: dict[str, Any]) -> bool:
    return any(key in turn for key in _CONTENTS)


def _role(turn: dict[str, Any]) -> str:
    return str(turn.get("role", turn.get("from"))).strip().lower()


def _append(conversation: Conversation, message: Message) -> None:
    """Some layouts store a thought, words and each call as turns of their own. A model writes them as one."""
    chat = conversation.messages
    follows_itself = chat and chat[-1]["role"] == message["role"] == "assistant"
    if not (follows_itself and ("tool_calls" in message or _only_thinks(chat[-1]))):
        chat.append(message)
        return
    turn = chat[-1]
    if turn.get("weight") != message.get("weight"):
        conversation.doubt = "only a part of a turn is marked to be learned, but its words and calls are one turn"
    for key in ("content", THOUGHT):
        if message.get(key):
            turn[key] = "\n\n".join(filter(None, (turn.get(key), message[key])))
    if "tool_calls" in message:
        turn["tool_calls"] = turn.get("tool_calls", []) + message["tool_calls"]


def _only_thinks(message: Message) -> bool:
    return THOUGHT in message and not (message["content"] or "tool_calls" in message)


def _message(turn: dict[str, Any], conversation: Conversation) -> Message:
    """One turn in transformers' form. Its images and any doubt go to the conversation."""
    role = _role(turn)
    if role not in _ROLES:
        given = turn.get("role", turn.get("from"))
        raise ValueError(f"a message has the unknown role {given!r}: use system, user, assistant or tool")
    content = turn.get("content", turn.get("value"))
    if len(turn) == 2 and isinstance(content, str) and role not in _CALL_ROLES:  # nearly all turns, and so kept quick
        return {"role": _ROLES[role], "content": content}

    calls = _calls(turn.get("tool_calls") or turn.get("function_call"))
    thoughts = [next((_text(turn[name]) for name in THOUGHT_NAMES if turn.get(name)), "")]
    parts = content if isinstance(content, list) and all(isinstance(part, dict) for part in content) else None
    if role in _CALL_ROLES and not calls:
        content, parts, calls = "", None, _calls(content)
    elif _ROLES[role] == "tool" and not all("type" in part for part in parts or ()):  # a result may be any JSON
        parts = None
    if parts is not None:
        thoughts += [_text(part) for part in parts if part.get("type") in THOUGHT_NAMES]
        calls += [call for part in parts if part.get("type") == "tool_call" for call in _calls(part.get("value", part))]
        shown = [part for part in parts if part.get("type") not in (*THOUGHT_NAMES, "tool_call")]
        content = _joined(shown, conversation.images)

    message: Message = {"role": _ROLES[role], "content": cells.as_text(content) or cells.as_text(turn.get("refusal"))}
    message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
    if thought := "\n\n".join(dict.fromkeys(filter(None, thoughts))):
        message[THOUGHT] = thought
    if calls:
        message["tool_calls"] = calls
    is_assistant = message["role"] == "assistant"
    is_learned = _is_learned(turn, is_assistant, conversation)
    texts = [part for part in parts or () if part.get("type") not in _IMAGE_PARTS]
    of_parts = {_is_learned(part, is_assistant, conversation) for part in texts}
    if is_learned and len(of_parts) > 1:
        conversation.doubt = "only some parts of a turn are marked to be learned, but a turn is learned whole"
    if not is_learned or of_parts == {False}:
        message["weight"] = 0
    return message


def _is_learned(fields: dict[str, Any], is_assistant: bool, conversation: Conversation) -> bool:
    """Whether no mark of a turn, or of a part, leaves it out. Only the assistant's turns can be learned."""
    is_learned = True
    for name, value in fields.items():
        if name in _KNOWN or value in (None, "", [], {}) or (name in MARKS and not is_assistant):
            continue
        if name in MARKS and as_switch(value) is not None:
            is_learned = is_learned and bool(as_switch(value))
        elif name in MARKS:
            conversation.doubt = f"a message's {name} is {value!r:.40}, but a turn is learned (1) or not (0)"
        elif _MAY_MATTER.search(name) or (is_assistant and isinstance(value, bool) and name not in _RATINGS):
            conversation.doubt = f"a message has the unknown field {name}, which may change what is learned: remove it"
    return is_learned


def _joined(parts: list[dict[str, Any]], images: list[Any]) -> str:
    """The parts as one text. The images that they hold are added to `images`."""
    has_images = any(part.get("type") in _IMAGE_PARTS for part in parts)
    joined, previous = "", ""
    for part in parts:
        if part.get("type") in _IMAGE_PARTS:
            joined, previous = joined + IMAGE, ""
            if image := next(filter(None, map(part.get, ("image", "path", "url", "image_url", "value"))), None):
                images.append(image)
            continue
        text = part.get("text", part.get("value") if part.get("type") == "text" else part.get("refusal"))
        if not isinstance(text, str):
            if part.get("type") == "text":
                raise ValueError("a message has a part of the type 'text' with no string under `text` or `value`")
            raise ValueError(f"a message has a part of the type {part.get('type')!r}: only text and images are read")
        if has_images:  # the images have their places, so a mark in the text is text
            text = text.replace(IMAGE, IMAGE[0] + CUT + IMAGE[1:])
        if previous[-1:].strip() and text[:1].strip():  # or "1" and "2" would be read as 12
            joined += "\n"
        joined, previous = joined + text, text or previous
    return joined


def _text(thinking: Any) -> str:
    """Thinking is text, a part, or a list of parts."""
    if isinstance(thinking, list):
        return "\n".join(map(_text, thinking))
    if isinstance(thinking, dict):
        for key in (*THOUGHT_NAMES, "text", "value", "content"):
            if key in thinking:
                return _text(thinking[key])
        raise ValueError(f"a message's thinking has no text, only the fields {', '.join(thinking)}")
    return cells.as_text(thinking)


def _calls(value: Any) -> list[dict[str, Any]]:
    listed = cells.parsed(value) or []
    calls = [cells.parsed(call) for call in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(call, dict) and ("function" in call or "name" in call) for call in calls):
        raise ValueError("a tool call must be an object with a name and arguments")
    calls = [_as_function(call, "arguments") for call in calls]
    for function in (call["function"] for call in calls):
        if "arguments" not in function and "parameters" in function:  # Llama's name, which no template reads
            function["arguments"] = cells.parsed(function.pop("parameters"))
    return calls


def _as_function(item: dict[str, Any], nested: str) -> dict[str, Any]:
    """`{"type": "function", "function": ...}`, with its `nested` field an object: OpenAI stores that as text."""
    if "function" not in item:
        item = {"function": item}
    function = dict(cells.parsed(item["function"]))
    if nested in function:
        function[nested] = {} if function[nested] in ("", "{}") else cells.parsed(function[nested])
    return {"type": "function"} | item | {"function": function}
