"""The check that a chat template keeps all of a chat, and the repairs for one that does not.

Templates drop in silence what they have no place for: a second system message, a second call, the words beside a call.
Searching the output for the real texts would not show that, since "4" is found anywhere and a result may be escaped.
So the template is tried on a stand-in of the same *shape*, in which each text is a marker of its own. The fewest
repairs that bring out every marker are then made to every chat of that shape. A data set has few shapes, so this
costs next to nothing for each row.

Thinking may be missing: each family has its rule for which earlier thoughts its model reads. `turns.py` sees to it that
the thought of a turn to learn is there. Of a tool only the name must come out, since a user's template may be brief
on purpose.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from lora_grpo.errors import first_line
from lora_grpo.records import Message

Repair = Callable[[Sequence[Message]], list[Message]]
Write = Callable[[Sequence[Message], Sequence[Any], bool], str]  # (a chat, its tools, whether a reply is to follow)

THOUGHT = "reasoning_content"  # the field of a message that holds its thinking

_LISTED = 8  # of the last turns, in an error


class Outline(NamedTuple):
    """A message without its texts. Ids are renumbered, or empty, since some templates look a result up by its id."""

    role: str
    has_words: bool = True
    has_thought: bool = False
    call_ids: tuple[str, ...] = ()
    result_id: str = ""


Shape = tuple[Outline, ...]


def shape_of(messages: Sequence[Message]) -> Shape:
    ids: dict[str, str] = {}

    def renumbered(given: Any) -> str:
        return ids.setdefault(str(given), f"call{len(ids):05d}") if given else ""

    shape = []
    for message in messages:
        call_ids = tuple(renumbered(call.get("id")) for call in message.get("tool_calls") or ())
        has_words, has_thought = bool(message.get("content")), bool(message.get(THOUGHT))
        result_id = renumbered(message.get("tool_call_id"))
        shape.append(Outline(message["role"], has_words, has_thought, call_ids, result_id))
    return tuple(shape)


def plan(write: Write, reads_hermes: bool, shape: Shape, tools: int, to_reply: bool) -> tuple[Sequence[Repair], str]:
    """The fewest repairs with which a chat of this shape loses nothing. If none do, what the template cannot hold.

    `reads_hermes` says that an episode would read Hermes' calls, were the template to write none.
    """
    chat, schemas, wanted = _stand_in(shape, tools)
    possible = [repair for repair in _REPAIRS if repair(chat) != chat]
    if reads_hermes and tools and _calls_as_text(chat) != chat and not keeps(write, *calling(1)):
        possible.append(_calls_as_text)
    losses, refusal = [], ""
    for count in range(len(possible) + 1):
        for repairs in itertools.combinations(possible, count):
            try:
                text = write(repaired(chat, repairs), schemas, to_reply)
            except (TemplateError, TypeError) as error:
                refusal = first_line(error)
                continue
            lost = [what for marker, what in wanted.items() if marker not in text and not _is_rule(marker, write)]
            if not lost:
                return repairs, ""
            losses.append(lost)
    if losses:
        return (), min(losses, key=len)[0]
    roles = ", ".join("tool calls" if one.call_ids else one.role for one in shape[-_LISTED:])
    return (), f"{'tools and ' if tools else ''}turns in the order {roles} ({refusal})"


def repaired(messages: Sequence[Message], repairs: Sequence[Repair]) -> Sequence[Message]:
    for repair in repairs:
        messages = repair(messages)
    return messages


def keeps(write: Write, *shape: Outline) -> bool:
    """Whether the template writes every message of a chat of this shape, with no repair."""
    chat, _, wanted = _stand_in(shape, 0)
    has_calls = any(one.call_ids for one in shape)  # a tokenizer may have another template for a chat with tools
    try:
        text = write(chat, _stand_in((), has_calls, "tool")[1], True)
    except (TemplateError, TypeError):
        return False
    return all(marker in text for marker in wanted)


def calling(calls: int, has_words: bool = False) -> Shape:
    """A question, a turn with so many calls, and their results."""
    ids = tuple(f"call{number:05d}" for number in range(calls))
    results = (Outline("tool", result_id=one) for one in ids)
    return Outline("user"), Outline("assistant", has_words, call_ids=ids), *results


def _is_rule(marker: str, write: Write) -> bool:
    """gpt-oss takes the words beside a call for thinking, which it reads only until the answer is given."""
    return marker.endswith("aside") and keeps(write, *calling(1, has_words=True))


def _stand_in(
    shape: Shape, tools: int, stem: str = "zq7x"
) -> tuple[list[Message], list[dict[str, Any]], dict[str, str]]:
    """A chat of this shape, its tools, and for each marker in them what it stands for."""
    wanted: dict[str, str] = {}

    def marker(what: str, ending: str = "x") -> str:
        text = f"{stem}{len(wanted)}{ending}"
        wanted[text] = what
        return text

    schemas = []
    for _ in range(tools):
        parameters = {"type": "object", "properties": {"value": {"type": "string", "description": "?"}}}
        function = {"name": marker("tools"), "description": "?", "parameters": parameters | {"required": ["value"]}}
        schemas.append({"type": "function", "function": function})

    answers = [number for number, one in enumerate(shape, 1) if one.role == "assistant" and not one.call_ids]
    chat = []
    for number, one in enumerate(shape, 1):
        message: Message = {"role": one.role, "content": ""}
        for place, call_id in enumerate(one.call_ids):
            what = f"{'several tool calls in a turn' if place else 'tool calls'} (message {number})"
            call = {"type": "function", "function": {"name": marker(what), "arguments": {"value": marker(what)}}}
            message.setdefault("tool_calls", []).append(call | ({"id": call_id} if call_id else {}))
        if one.has_words and one.call_ids:
            is_answered = answers and answers[-1] > number
            message["content"] = marker(f"words beside a call (message {number})", "aside" if is_answered else "x")
        elif one.has_words:
            kind = "tool results" if one.role == "tool" else f"this {one.role} message"
            message["content"] = marker(f"{kind} (message {number})")
        if one.has_thought:
            message[THOUGHT] = "?"
        if one.role == "tool":
            message |= {"name": "f"} | ({"tool_call_id": one.result_id} if one.result_id else {})
        chat.append(message)
    return chat, schemas, wanted


# The repairs. None may split the last message: it may be a turn to learn, which the model must write as one.


def _one_system_message(messages: Sequence[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    return [_joined(system), *rest] if system else rest


def _without_system_role(messages: Sequence[Message]) -> list[Message]:
    """The system's text goes to the head of the first question."""
    system, *rest = chat = _one_system_message(messages)
    if system["role"] != "system":
        return chat
    if rest and rest[0]["role"] == "user":
        return [_joined([system, rest[0]]), *rest[1:]]
    return [system | {"role": "user"}, *rest]


def _one_question_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """For a template whose roles must alternate."""
    chat: list[Message] = []
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        turns = list(run)
        chat += [_joined(turns)] if role == "user" else turns
    return chat


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """A turn with several calls becomes a turn for each, followed by its result."""
    chat, rest = [], list(messages)
    while rest:
        message = rest.pop(0)
        calls = message.get("tool_calls") or []
        results = list(itertools.takewhile(lambda one: one["role"] == "tool", rest))
        if len(calls) < 2 or len(results) != len(calls):
            chat.append(message)
            continue
        del rest[: len(results)]
        ids = [call.get("id") for call in calls]
        if all(result.get("tool_call_id") in ids for result in results):  # they may have come back in any order
            results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        for call, result in zip(calls, results, strict=True):
            chat += [message | {"tool_calls": [call]}, result]
            message = {key: value for key, value in message.items() if key != THOUGHT} | {"content": ""}
    return chat


def _words_into_thought(messages: Sequence[Message]) -> list[Message]:
    """For a template that takes either words or a thought beside a call."""
    chat = []
    for message in messages:
        if message.get("tool_calls") and message.get("content") and message.get(THOUGHT):
            message = message | {"content": "", THOUGHT: f"{message[THOUGHT]}\n\n{message['content']}"}
        chat.append(message)
    return chat


def _words_before_call(messages: Sequence[Message]) -> list[Message]:
    """For a template that writes a turn's calls in place of its words."""
    chat = []
    for message in messages[:-1]:
        if message.get("tool_calls") and message.get("content"):
            chat.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        chat.append(message)
    return [*chat, messages[-1]]


def _calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """For a template that shows tools and leaves the calls in the text, as SmolLM3's does."""
    chat = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
        texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        chat.append(rest | {"content": "\n".join(filter(None, texts))})
    return chat


def _joined(messages: Sequence[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(message["content"] for message in messages)}


_REPAIRS = (
    _one_system_message,
    _without_system_role,
    _one_question_at_a_time,
    one_call_a_turn,
    _words_into_thought,
    _words_before_call,
)
