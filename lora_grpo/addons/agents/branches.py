"""An agent's episode as a tree of token ids. Each path from a root to a leaf is one `Reply`.

A request whose messages go on from an earlier request and its answer extends that path: the sampled ids stay, and
only what the agent added is tokenised. Any other request starts a branch. A sampled token has mask 1 on one path.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from lora_grpo.addons.agents.completions import Answer, ApiError, ChatRequest
from lora_grpo.addons.vision import pictures
from lora_grpo.data.chat import Chat
from lora_grpo.data.dataset import Prompts
from lora_grpo.data.tool_calls import Message, ParsedMessage
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.grading.answers import opened_thought
from lora_grpo.records import Prompt, Reply, Sampling, Turn

OVERFLOW = "context_length_exceeded"
_SHOWN = 60  # characters of a message that has changed


@dataclass(eq=False)
class Node:
    """One request, and the turn that answers it."""

    ask: ChatRequest
    template: TurnTemplate
    prompt: Prompt
    reply: Reply  # its path, which later nodes may make longer
    before: str  # the rendered chat that the turn goes on from
    past: list[Message] = field(default_factory=list)  # since the prompt, with stand-ins for the policy's turns
    added: list[Message] = field(default_factory=list)  # by the agent, since the turn before it
    shown: list[Message] = field(default_factory=list)  # the path's messages up to `added`
    start: int = 0  # of the turn, in the path's ids
    forced: int = 0  # how many of its tokens the request dictated
    # Once it is sampled:
    end: int = 0
    open_text: str | None = None  # the turn, unless a stop token closed it
    text: str = ""
    answer: Answer = field(init=False)

    @property
    def history(self) -> list[Message]:
        return [*self.ask.messages, self.answer.said.message]

    @property
    def messages(self) -> list[Message]:
        """Those of its path that follow the prompt, up to its own turn."""
        return [*self.shown, *self.added, self.answer.said.message]

    @property
    def met_runs_limit(self) -> bool:
        """A turn that the request's own `max_tokens` ends is as the agent wanted it."""
        return self.answer.is_cut_off and self.answer.completion_tokens != self.ask.max_tokens

    def path(self) -> Reply:
        """Up to the end of its turn."""
        reply, end = self.reply, self.end
        path = Reply(reply.ids[:end], reply.logprobs[:end], not self.met_runs_limit, mask=reply.mask[:end])
        return replace(path, prompt=self.prompt, text=self.text, messages=self.messages, forked_at=reply.forked_at)


class Roots:
    """The prompts that a group's episodes begin their paths with. Equal ones are one object, and computed once."""

    def __init__(self, row: Prompt, data: Prompts, most_tokens: int) -> None:
        self._row, self._data, self._most_tokens = row, data, most_tokens
        self._prompts: dict[str, Prompt] = {}

    def prompt(self, ask: ChatRequest, template: TurnTemplate) -> Prompt:
        key, too_long = json.dumps([ask.messages, ask.tools, ask.images]), self._too_long()
        if key not in self._prompts:
            if not template.may_fit(ask.messages, self._most_tokens):
                raise too_long
            self._data.chat.check_shows(ask.messages, ask.tools)
            row = replace(self._row, tools=ask.tools, images=[pictures.checked_bytes(one) for one in ask.images])
            self._prompts[key] = self._data.with_messages(row, template.guarded(ask.messages))
        if len(self._prompts[key].ids) > self._most_tokens:
            raise too_long
        return self._prompts[key]

    def _too_long(self) -> ApiError:
        return overflow(f"a new chat may have {self._most_tokens} tokens (--prompt_max_len)")


class Tree:
    """Its methods are called between turns, while the engine leaves the paths alone."""

    def __init__(self, roots: Roots, chat: Chat, stop_ids: tuple[int, ...], sampling: Sampling) -> None:
        self._roots, self._chat, self._stop_ids, self._sampling = roots, chat, stop_ids, sampling
        self.seen: list[Node] = []  # those whose answer reached the agent. No other is extended or trained on

    def begin(self, ask: ChatRequest) -> tuple[Node, Turn]:
        template = _template(self._chat, self._stop_ids, json.dumps(ask.tools))
        node, ids = self._extension(ask, template) or self._branch(ask, template)
        forced = [] if ask.must_call is None else template.opening(ask.must_call, node.before)
        node.start, node.forced = len(node.reply.ids) + len(ids), len(forced)
        room = self._sampling.max_tokens - node.start - node.forced
        if room < 1:
            raise self._path_is_full()
        node.reply.append_observation(ids + forced)
        stop_texts = (*self._sampling.stop_texts, *ask.stop)
        return node, Turn(node.prompt, node.reply, min(room, ask.max_tokens or room), stop_texts)

    def read(self, node: Node, number: int) -> Answer:
        """The answer to a node that the engine has had."""
        ask, reply, decode = node.ask, node.reply, self._chat.tokenizer.decode
        ids, node.end = reply.ids[node.start :], len(reply.ids)
        sampled = len(ids) - node.forced
        if not sampled:
            raise overflow("the engine cannot go on from this chat")
        stop_token = decode(ids[-1:]) if ids[-1] in self._sampling.stop_ids else ""
        text = decode(ids[:-1] if stop_token else ids)
        node.open_text = None if stop_token else text
        own_text = len(decode(ids[: node.forced]))
        text = text[: min((text.find(one, own_text) for one in ask.stop if one in text[own_text:]), default=None)]
        node.text = self._chat.reply_prefix + text

        said = (
            node.template.read(text, stop_token, node.before)
            if reply.finished and ask.may_call
            else ParsedMessage(node.text)
        )
        calls = [call for call in said.calls if call.parses][: 1 if ask.only_one_call else None]
        thought, content = node.template.apart(node.text, said.content, node.before)
        read = len(node.prompt.ids) + node.end - sampled
        node.answer = Answer(number, ParsedMessage(content, calls), thought, not reply.finished, read, sampled)
        return node.answer

    def episode(self) -> Reply:
        """The first path, with the others as its branches and with the messages of all."""
        paths = [node.path() for node in {id(node.reply): node for node in self.seen}.values()]  # to the last of each
        first, *others = paths
        first.branches = [(path.prompt, path) for path in others if path.prompt]
        first.messages = [message for node in self.seen for message in (*node.added, node.answer.said.message)]
        last = self.seen[-1]
        first.text = opened_thought(last.before, last.text) + last.text
        first.turns, first.first_break = len(self.seen), self._first_break()
        return first

    def _branch(self, ask: ChatRequest, template: TurnTemplate) -> tuple[Node, list[int]]:
        prompt = self._roots.prompt(ask, template)
        return Node(ask, template, prompt, Reply([], [], finished=False), prompt.text), []

    def _extension(self, ask: ChatRequest, template: TurnTemplate) -> tuple[Node, list[int]] | None:
        """The node, and the ids that stand between its parent's turn and its own."""
        parents = [node for node in self.seen if _goes_on_from(ask, node)]
        if not parents:
            return None
        parent = max(parents, key=lambda node: (len(node.history), node.end == len(node.reply.ids)))
        added = ask.messages[len(parent.history) :]
        if not template.may_fit(added, self._sampling.max_tokens - parent.end):
            raise self._path_is_full()
        before = template.render(parent.prompt, parent.past, added)
        if not template.appends(before, added):
            return None
        role = "tool" if added and added[0]["role"] == "tool" else "user"
        ids = template.between(before, role, parent.open_text, self._sampling.stop_texts + parent.ask.stop)
        reply = parent.reply
        if len(reply.ids) > parent.end:  # a fork: the path has gone on in another way, and keeps the shared tokens
            reply = Reply([], [], finished=False, forked_at=parent.end)
            reply.append_observation(parent.reply.ids[: parent.end])
        past = [*parent.past, *template.exchange(added)]
        return Node(ask, template, parent.prompt, reply, before, past, added, parent.messages), ids

    def _path_is_full(self) -> ApiError:
        return overflow(f"a chat may grow by {self._sampling.max_tokens} tokens (--generate_max_len)")

    def _first_break(self) -> str:
        """Why the first branch began, in words."""
        number = next((number for number, node in enumerate(self.seen) if node.reply is not self.seen[0].reply), 0)
        if not number:
            return ""
        ask = self.seen[number].ask
        same, nearest = max(
            (_shared(ask.messages, node.history), place) for place, node in enumerate(self.seen[:number])
        )
        earlier = self.seen[nearest]
        about = f"call {number + 1} does not go on from call {nearest + 1}"
        if same == len(ask.messages):
            return f"{about}: it asks again what stood before message {same + 1}"
        if same < len(earlier.history):
            return f"{about}: message {same + 1} {_change(earlier.history[same], ask.messages[same])}"
        if ask.tools != earlier.ask.tools:
            return f"{about}: its tools are different"
        return f"{about}: an image, or a message that the chat template moves, follows message {same}"


def overflow(limit: str) -> ApiError:
    """Agents know this error by its code, or by these words."""
    return ApiError(f"maximum context length exceeded: {limit}", "messages", OVERFLOW)


@functools.lru_cache(maxsize=64)
def _template(chat: Chat, stop_ids: tuple[int, ...], tools: str) -> TurnTemplate:
    return TurnTemplate(chat, stop_ids, json.loads(tools), has_user_turns=True)


def _goes_on_from(ask: ChatRequest, node: Node) -> bool:
    has_same_head = ask.tools == node.ask.tools and ask.images == node.ask.images
    return has_same_head and _shared(ask.messages, node.history) == len(node.history)


def _shared(messages: Sequence[Message], others: Sequence[Message]) -> int:
    """How many messages both begin with."""
    differences = (place for place, pair in enumerate(zip(messages, others, strict=False)) if _differ(*pair))
    return next(differences, min(len(messages), len(others)))


def _differ(one: Message, other: Message) -> bool:
    return one["role"] != other["role"] or _gist(one) != _gist(other)


def _gist(message: Message) -> tuple[str, list[Any]]:
    """What a client's echo keeps. It may drop the thinking, strip the text, and spell ids and arguments anew."""
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return content, [(function.get("name"), function.get("arguments", {})) for function in functions]


def _change(was: Message, now: Message) -> str:
    texts = [f"{content}{calls or ''}" for content, calls in (_gist(was), _gist(now))]
    start = max(0, len(commonprefix(texts)) - _SHOWN // 3)
    old, new = (repr(("..." if start else "") + text[start : start + _SHOWN]) for text in texts)
    return f"was [{was['role']}] {old}, and is now [{now['role']}] {new}"
