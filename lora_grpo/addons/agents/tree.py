"""An episode as a tree of token ids. Each path from a root to a leaf is one sequence to train on.

An agent speaks in messages, and text does not encode back to the ids that were sampled. So a request whose messages go
on from an earlier request and its answer *extends* that path: the sampled ids stay, and only what the agent added is
tokenised. Any other request starts a *branch*. A sampled token has mask 1 on one path, however many paths hold it.

Tools and environments only ever extend, so their tree is a single path.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from lora_grpo.data.chat import Chat
from lora_grpo.data.tool_calls import ParsedMessage, Schema
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.records import Message, Prompt, Reply, Sampling, Turn

_SHOWN = 60  # characters of a message that has changed


@dataclass
class ChatRequest:
    """What an agent asks of the policy."""

    messages: list[Message]  # as chat templates read them
    images: list[str] = field(default_factory=list)  # data: URLs
    tools: list[Schema] = field(default_factory=list)
    may_call: bool = True
    must_call: str | None = None  # a tool's name, or "" for any
    allowed_tools: list[str] | None = None  # a turn that calls any other is text
    only_one_call: bool = False
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    is_verbatim: bool = False  # the answer keeps its thinking, and the calls that do not parse


@dataclass
class Answer:
    number: int  # within the episode. Ids are made from it, since an agent may quote them to the model
    parsed: ParsedMessage
    thought: str  # which has been taken out of `parsed`
    text: str  # the whole turn as it was written, from --reply_prefix on
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int


@dataclass
class Tokens:
    """What the policy read for a turn, and what it sampled."""

    prompt_ids: list[int]
    ids: list[int]
    texts: list[str]
    logprobs: list[float]


class ContextOverflow(Exception):
    """A chat cannot go on. litellm and LangChain know by the first words that a shorter one could."""

    def __init__(self, limit: str, is_engines: bool = False, is_too_long: bool = True) -> None:
        super().__init__(f"prompt is too long, maximum context length exceeded: {limit}" if is_too_long else limit)
        self.is_engines = is_engines  # no limit of the run was met: the engine gave no token


# The prompt with which a request begins a new branch, and the template of that branch's later turns.
RootOf = Callable[[ChatRequest], tuple[Prompt, TurnTemplate]]


@dataclass(eq=False)
class Node:
    """One request, and the turn that answers it."""

    request: ChatRequest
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
    answer: Answer = field(init=False)

    @property
    def history(self) -> list[Message]:
        """What a request must begin with, to go on from here."""
        return [*self.request.messages, self.answer.parsed.message]

    @property
    def messages(self) -> list[Message]:
        """Those of its path that follow the prompt, up to its own turn."""
        return [*self.shown, *self.added, self.answer.parsed.message]

    @property
    def met_runs_limit(self) -> bool:
        """A turn that the request's own `max_tokens` ends is as the agent wanted it."""
        return self.answer.is_cut_off and self.answer.completion_tokens != self.request.max_tokens

    def path(self) -> Reply:
        """Up to the end of its turn, so that it ends on a token of the policy's."""
        reply, end = self.reply, self.end
        path = Reply(reply.ids[:end], reply.logprobs[:end], not self.met_runs_limit, mask=reply.mask[:end])
        path.text, path.messages = self.answer.text, self.messages
        return replace(path, prompt=self.prompt, forked_at=reply.forked_at)


class EpisodeTree:
    """`begin` and `read` are called between turns, while the engine leaves the paths alone."""

    def __init__(self, root_of: RootOf, chat: Chat, sampling: Sampling) -> None:
        self._root_of, self._chat, self._sampling = root_of, chat, sampling
        self.seen: list[Node] = []  # those whose answer reached the agent. No other is extended or trained on

    def begin(self, request: ChatRequest) -> tuple[Node, Turn]:
        """Put a request's tokens on a path, and say what the engine is to sample there."""
        node, ids = self._extension(request) or self._branch(request)
        forced = [] if request.must_call is None else node.template.opening(request.must_call, node.before)
        node.start, node.forced = len(node.reply.ids) + len(ids), len(forced)
        room = self._sampling.max_tokens - node.start - node.forced
        if room < 1:
            raise self._path_is_full()
        node.reply.append_observation(ids + forced)
        stop_texts = (*self._sampling.stop_texts, *request.stop)
        return node, Turn(node.prompt, node.reply, min(room, request.max_tokens or room), stop_texts)

    def read(self, node: Node, number: int) -> Answer:
        """The answer to a node that the engine has had."""
        request, reply, decode = node.request, node.reply, self._chat.tokenizer.decode
        ids, node.end = reply.ids[node.start :], len(reply.ids)
        sampled = len(ids) - node.forced
        if not sampled:
            raise ContextOverflow("the engine cannot go on from this chat", is_engines=True)
        stop_token = decode(ids[-1:]) if ids[-1] in self._sampling.stop_ids else ""
        text = decode(ids[:-1] if stop_token else ids)
        node.open_text = None if stop_token else text
        text = _before_stop(text, request.stop, start=len(decode(ids[: node.forced])))
        whole = self._chat.reply_prefix + text

        parsed, thought = ParsedMessage(whole), ""
        if reply.finished and request.may_call:  # a turn that was cut off holds no call
            parsed = node.template.read(text, stop_token, node.before)
        if request.allowed_tools is not None and any(call.name not in request.allowed_tools for call in parsed.calls):
            parsed = ParsedMessage(whole)
        if not request.is_verbatim:
            calls = [call for call in parsed.calls if call.parses]
            thought, content = node.template.apart(whole, parsed.content, node.before)
            parsed = ParsedMessage(content, calls[:1] if request.only_one_call else calls)
        prompt_tokens = len(node.prompt.ids) + node.end - sampled
        node.answer = Answer(number, parsed, thought, whole, not reply.finished, prompt_tokens, sampled)
        return node.answer

    def tokens(self, answer: Answer) -> Tokens:
        """Those of an answer that has reached the agent."""
        node = next(node for node in self.seen if node.answer is answer)
        reply, sampled = node.reply, slice(node.start + node.forced, node.end)
        texts = [self._chat.tokenizer.decode([token]) for token in reply.ids[sampled]]
        return Tokens(node.prompt.ids + reply.ids[: sampled.start], reply.ids[sampled], texts, reply.logprobs[sampled])

    def reply(self) -> Reply:
        """The episode: its first path, with the others as its branches, the messages of all, and the last turn."""
        if not self.seen:
            return Reply([], [], finished=False, turns=0)
        leaves = {id(node.reply): node for node in self.seen}  # the last node of each path
        first, *others = [node.path() for node in leaves.values()]
        first.branches = [(path.prompt, path) for path in others if path.prompt]
        first.messages = [message for node in self.seen for message in (*node.added, node.answer.parsed.message)]
        last = self.seen[-1]
        first.text, first.finished = last.answer.text, not last.met_runs_limit
        first.turns, first.first_break = len(self.seen), self._first_break()
        return first

    def _branch(self, request: ChatRequest) -> tuple[Node, list[int]]:
        prompt, template = self._root_of(request)
        return Node(request, template, prompt, Reply([], [], finished=False), prompt.text), []

    def _extension(self, request: ChatRequest) -> tuple[Node, list[int]] | None:
        """The node, and the ids that stand between its parent's turn and its own. None if it has no parent."""
        parent = self._parent(request)
        if not parent:
            return None
        template, added = parent.template, request.messages[len(parent.history) :]
        if not template.may_fit(added, self._sampling.max_tokens - parent.end):
            raise self._path_is_full()
        before = template.render(parent.prompt, parent.past, added)
        if not template.appends(before, added):
            return None
        role = "tool" if added and added[0]["role"] == "tool" else "user"
        ids = template.between(before, role, parent.open_text, self._sampling.stop_texts + parent.request.stop)
        reply = parent.reply
        if len(reply.ids) > parent.end:  # a fork: the path has gone on in another way, and keeps the shared tokens
            reply = Reply([], [], finished=False, forked_at=parent.end)
            reply.append_observation(parent.reply.ids[: parent.end])
        past = [*parent.past, *template.exchange(added)]
        return Node(request, template, parent.prompt, reply, before, past, added, parent.messages), ids

    def _parent(self, request: ChatRequest) -> Node | None:
        """Of the nodes that it goes on from, the deepest; and of those, one that still ends its path."""

        def preference(node: Node) -> tuple[int, bool]:
            return len(node.request.messages), node.end == len(node.reply.ids)

        candidates = sorted(self.seen, key=preference, reverse=True)
        return next((node for node in candidates if _goes_on_from(request, node)), None)

    def _path_is_full(self) -> ContextOverflow:
        return ContextOverflow(f"a chat may grow by {self._sampling.max_tokens} tokens (--generate_max_len)")

    def _first_break(self) -> str:
        """Why the first branch began, in words."""
        number = next((number for number, node in enumerate(self.seen) if node.reply is not self.seen[0].reply), 0)
        if not number:
            return ""
        request = self.seen[number].request
        same, nearest = max(
            (_shared(request.messages, node.history), place) for place, node in enumerate(self.seen[:number])
        )
        earlier = self.seen[nearest]
        about = f"call {number + 1} does not go on from call {nearest + 1}"
        if same == len(request.messages):
            return f"{about}: it asks again what stood before message {same + 1}"
        if same < len(earlier.history):
            return f"{about}: message {same + 1} {_change(earlier.history[same], request.messages[same])}"
        if request.tools != earlier.request.tools:
            return f"{about}: its tools are different"
        return f"{about}: an image, or a message that the chat template moves, follows message {same}"


def _before_stop(text: str, stops: Sequence[str], start: int) -> str:
    """A request's stop text is no part of its answer, as in OpenAI's API. It does not count before `start`."""
    places = [text.find(stop, start) for stop in stops if stop in text[start:]]
    return text[: min(places)] if places else text


def _goes_on_from(request: ChatRequest, node: Node) -> bool:
    has_same_head = request.tools == node.request.tools and request.images == node.request.images
    return has_same_head and _shared(request.messages, node.history) == len(node.history)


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
