"""A rendered chat, cut into the policy's turns and what the template puts between them.

Templates rewrite the past: they drop earlier thinking, and move the system text. So no sampled turn is ever rendered
again. A stand-in that ends in a mark takes its place, and what the template writes after the mark is all that is
tokenised. The *answers* to a turn are the messages that follow it: tool results, or an observation as a user's turn.
A stored turn is rendered as the last of its chat, which gives the tokens that the policy would have sampled.

Episodes and the warm-up's examples share this, so that both have the same tokens. A plain run does not import it.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from jinja2 import TemplateError

from lora_grpo.data import tool_calls
from lora_grpo.data.chat import CUT, Chat, no_place_for, with_cut
from lora_grpo.data.repairs import THOUGHT
from lora_grpo.data.tool_calls import Call, ParsedMessage, Schema
from lora_grpo.errors import RunError, first_line
from lora_grpo.grading.thinking import MARKUPS, THINK, THINKING, conclusion
from lora_grpo.records import Message, Prompt

_MARK = "Kx4endOfTurn9"
_ANSWER = "Kx4answer9"
_NAME = "Kx4name9"
_QUESTION = [{"role": "user", "content": "?"}]


@dataclass(frozen=True)
class _Seam:
    """What follows the mark before the answers to that turn."""

    rest_of_turn: str  # the end of a call's syntax, which the policy has written in its own way
    closer: str  # the token that ends the turn, if the template has one


class TurnTemplate:
    """A chat template, tried once. It refuses at once one that cannot hold these tools or, if asked, users' turns."""

    def __init__(
        self, chat: Chat, stop_ids: Sequence[int], schemas: Sequence[Schema] = (), has_user_turns: bool = False
    ) -> None:
        self._chat, self._stop_ids, self._schemas = chat, stop_ids, schemas
        self._markup = {number: token.content for number, token in chat.tokenizer.added_tokens_decoder.items()}
        spellings = [re.escape(token) for token in self._markup.values() if len(token.strip()) > 1]
        self._any_markup = re.compile("|".join(spellings) or "(?!)")
        self._described = getattr(chat.tokenizer, "response_template", None)
        self._format = None if self._described else tool_calls.TAGGED
        self._seams: dict[str, _Seam] = {}
        self._call = ('<tool_call>\n{"name": "', '", "arguments": ')  # what stands before and after a call's name
        try:
            if has_user_turns:
                self._seam("user")
            if schemas:
                self._try_tools()
        except TemplateError as error:
            raise RunError(first_line(error)) from error

    def read(self, text: str, stop_token: str, before: str) -> ParsedMessage:
        """The turn whose sampled text is `text`, and which follows the rendered chat `before`."""
        text, before = self._chat.reply_prefix + text, before.removesuffix(self._chat.reply_prefix)
        if not self._schemas:
            return ParsedMessage(text)
        turns = [self._format.read(text, before, self._schemas)] if self._format else []
        if self._described:
            turn = tool_calls.read_described(self._described, text + stop_token, before, self._schemas)
            # Its content is free of thinking. But it reads the text 1.50 as a number, and refuses some valid calls.
            if not turns or turns[0].calls == turn.calls:
                return ParsedMessage(turn.content.removesuffix(stop_token), turn.calls)
        return turns[0]

    def exchange(self, answers: Sequence[Message], content: str = "...") -> list[Message]:
        """A stand-in for a turn of the policy, and the answers to it."""
        answers = self.guarded(answers)
        results = list(itertools.takewhile(lambda answer: answer["role"] == "tool", answers))
        if not (results and self._chat.calls_a_turn):
            return [{"role": "assistant", "content": content}, *answers]
        requests = []
        for number, result in enumerate(results, 1):
            name, left = result["name"], len(results) - number
            call_id = f"call{left:05d}"  # Mistral's templates want nine characters, and write them after the mark
            function = {"name": name, "arguments": {} if left else {"value": content}}
            requests.append({"type": "function", "id": call_id, "function": function})
            result["tool_call_id"] = call_id
        if self._chat.calls_a_turn == 1:  # gpt-oss's drops all but the first, and Llama's refuses them
            requests = requests[-1:]
        return [{"role": "assistant", "content": "", "tool_calls": requests}, *answers]

    def guarded(self, messages: Sequence[Message]) -> list[Message]:
        """`Chat` guards special tokens. A tool must not forge `</tool_response>` either, which is often not one."""
        return [
            one | {key: self._any_markup.sub(with_cut, one[key]) for key in ("name", "content") if key in one}
            if one["role"] == "tool"
            else one
            for one in messages
        ]

    def may_fit(self, messages: Sequence[Message], room: int) -> bool:
        """A long page is judged by its start. The margin is for the tokens that a cut splits."""
        text, most = "".join(message["content"].strip() for message in messages), room + 16
        length = 8 * most
        while length < len(text):
            if len(self._chat.encode(text[:length])) > most:
                return False
            length *= 2
        return True

    def render(self, prompt: Prompt, past: Sequence[Message], answers: Sequence[Message]) -> str:
        """The chat of an episode: its prompt, its `past` exchanges, then a marked turn and these answers."""
        messages = [*prompt.messages, *past, *self.exchange(answers, _MARK)]
        try:
            return self._chat.render(messages, prompt.tools, len(prompt.images))
        except TemplateError as error:
            raise RunError(f"{prompt.where}: in a later turn, {first_line(error)}") from error

    def between(self, rendered: str, role: str, open_text: str | None, stop_texts: Sequence[str]) -> list[int]:
        """The tokens of `rendered` that follow the marked turn, whose answers have this role.

        `open_text` is the policy's turn if a stop string ended it, and None if a stop token did. That token
        stands for the template's own, which may differ: gpt-oss writes <|return|> where its template has <|end|>.
        """
        seam = self._seam(role)
        text = rendered.partition(_MARK)[2].removeprefix(seam.rest_of_turn)
        if seam.closer and (open_text is None or open_text.endswith(seam.closer)):
            return self._chat.encode(text)[1:]  # alone, the rest would get SentencePiece's opening space
        for stop in stop_texts:
            space, found, rest = text.partition(stop)
            if found and not space.strip() and (open_text or "").endswith(stop):  # the policy has begun the answer
                return self._chat.encode(rest)
        return self._chat.encode(text)

    # What follows is for a warm-up, whose turns are stored as messages.

    def as_sampled(self, context: Prompt, turn: Message, stop_texts: Sequence[str]) -> tuple[list[int], str | None]:
        """The tokens with which the policy would write `turn`; and its text, if a stop text ends it and no token."""
        chat = self._chat
        opening, text = self._as_written(context, turn)
        opening, text = opening + chat.reply_prefix, text.removeprefix(chat.reply_prefix)
        stop = next((one for one in stop_texts if turn["content"].rstrip().endswith(one) and one in text), "")
        if stop:
            text = text.rpartition(stop)[0] + stop

        # Alone, a text would get SentencePiece's opening space. Together, it may merge with the prompt's last token.
        start, ids = chat.encode(opening), chat.encode(opening + text)
        ids = ids[len(start) :] if ids[: len(start)] == start else chat.encode(text)
        if stop:
            return ids, text
        for place, token in enumerate(ids):
            if token in self._stop_ids and token in self._markup:
                return ids[: place + 1], None

        # No stop token ends the turn. GLM's is the next speaker's name, and a base model's is its eos.
        end = chat.tokenizer.eos_token_id
        if chat.template:
            answer = {"role": "tool", "name": "f"} if turn.get("tool_calls") else {"role": "user"}
            closer = self.between(self.render(context, [], [answer | {"content": "?"}]), answer["role"], "", ())[0]
            if closer in self._markup and closer in self._stop_ids:
                end = closer
            elif closer in self._markup and closer in ids[-2:]:  # the stop token stands for it, as in an episode
                ids = ids[: len(ids) - 1 - ids[::-1].index(closer)]
        return [*ids, self._stop_ids[0] if end is None else end], None

    def _as_written(self, context: Prompt, turn: Message) -> tuple[str, str]:
        """The end of the prompt for a reply, and how the template goes on from there with `turn` and its thought."""
        chat, turn, markup = self._chat, self._with_thought_apart(turn), self._chat.thinking or THINK
        *earlier, last = context.messages

        def rendered(*more: Message) -> str:
            messages = [*earlier, last | {"content": last["content"] + _MARK}, *more]
            return chat.render(messages, context.tools, len(context.images), not more).partition(_MARK)[2]

        opening, whole = rendered().removesuffix(chat.reply_prefix), rendered(turn)
        if THINK.closes in turn["content"] and THINK.closes not in whole:  # some drop even the last turn's thinking
            whole = rendered(turn | {"content": turn["content"].replace(THINK.closes, _ANSWER)})
            whole = whole.replace(_ANSWER, THINK.closes)
        header = opening  # what is left of the opening once a reply follows it
        if not whole.startswith(opening):
            header = _shared_start(opening, rendered({"role": "assistant", "content": "?"}))
        text = whole.removeprefix(header).removeprefix(opening.removeprefix(header).strip())
        if not chat.template:
            opening, text = "\n", turn["content"]
        is_dropped = THOUGHT in turn and _ANSWER not in rendered(turn | {THOUGHT: _ANSWER})
        if not whole.startswith(header) or (THOUGHT in turn and opening.rstrip().endswith(markup.closes)):
            raise ValueError(
                "the chat template writes this reply so that it does not go on from the prompt, as when a reply "
                "thinks although --chat_template_kwargs turn thinking off"
            )

        thought = chat.as_text(turn[THOUGHT].strip()) if is_dropped else ""
        end_of_thought = f"\n{markup.closes}" + ("\n\n" if markup is THINK else "")
        if opening.rstrip().endswith(markup.opens):  # unless it is closed, all of the reply would be a thought
            return opening, thought + (text if markup.closes in text else end_of_thought + text)
        return opening, f"{markup.opens}\n{thought}{end_of_thought}{text}" if thought else text

    def _with_thought_apart(self, turn: Message) -> Message:
        """A thought that opens the content in some family's markup, as a field for this family's template to write."""
        content = turn["content"].lstrip()
        for markup in MARKUPS if self._chat.thinking and THOUGHT not in turn else ():
            stays_text = markup is THINKING or markup is self._chat.thinking is THINK
            if content.startswith(markup.opens) and markup.closes in content and not stays_text:
                thought = content.removeprefix(markup.opens).partition(markup.closes)[0].strip()
                return turn | {"content": conclusion(content).strip()} | ({THOUGHT: thought} if thought else {})
        return turn

    # What follows is for an agent, whose requests ask for more.

    def appends(self, rendered: str, answers: Sequence[Message]) -> bool:
        """Whether `between` holds all of these answers. Some templates move a system message to the top."""
        if answers and answers[0]["role"] == "tool" and not self._schemas:
            return False
        after = rendered.partition(_MARK)[2].replace(CUT, "")
        return all(answer["content"].strip() in after for answer in answers if answer["role"] == "system")

    def opening(self, name: str, before: str) -> list[int]:
        """The tokens with which a turn after `before` must begin, to call this tool; with no name, any."""
        head, tail = self._call
        thought = (self._format or tool_calls.TAGGED).thought
        if before.rstrip().endswith(thought.opens) and thought.closes not in head:
            head = f"{thought.closes}\n{head}"
        # They are cut from a whole call, so that they are the tokens that the policy would write itself.
        ids = self._chat.encode(head + (name or self._schemas[0]["function"]["name"]) + tail)
        lengths = [len(self._chat.tokenizer.decode(ids[:count])) for count in range(1, len(ids) + 1)]
        if not name:
            return ids[: sum(length <= len(head) for length in lengths)]
        return ids[: sum(length <= len(head + name) for length in lengths) + 1]  # the one more ends the name

    def apart(self, text: str, content: str, before: str) -> tuple[str, str]:
        """The thinking in a turn's `text`, and its `content` without that."""
        before = before.removesuffix(self._chat.reply_prefix).rstrip()
        for opens, closes in ((one.thought.opens, one.thought.closes) for one in tool_calls.FORMATS):
            opened = opens if before.endswith(opens) else ""
            if opens in opened + text:
                thought = (opened + text).partition(opens)[2].partition(closes)[0]
                return thought.strip(), conclusion(content if closes in text else opened + content).strip()
        return "", conclusion(content)

    # What follows is found out once, by trying the template.

    def _try_tools(self) -> None:
        """Have the template write a call, and find the `Format` that reads it back."""
        name = self._schemas[0]["function"]["name"]
        prompt = self._chat.render(_QUESTION, self._schemas).removesuffix(self._chat.reply_prefix)
        result, seam = {"role": "tool", "name": name, "content": _ANSWER}, self._seam("tool")
        if not self._chat.calls_a_turn:
            return
        head = self._tried(result).partition(_MARK)[0]
        prompt = _shared_start(head, prompt)
        turn = head.removeprefix(prompt) + _MARK + seam.rest_of_turn
        named = self._tried(result | {"name": _NAME}).partition(_MARK)[0].removeprefix(prompt)
        self._call = named.partition(_NAME)[::2]
        written = [Call(name, {"value": _MARK})]
        if (
            self._described
            and tool_calls.read_described(self._described, turn + seam.closer, prompt, ()).calls != written
        ):
            return  # it describes another format than the template's
        self._format = next((one for one in tool_calls.FORMATS if one.read(turn, "", ()).calls == written), None)
        if not (self._format or self._described):
            raise RunError(
                "the chat template writes tool calls in a form that cannot be read here, so none would run. Give the "
                "tokenizer a response_template, or use another --chat_template, such as examples/tools.jinja."
            )

    def _tried(self, answer: Message) -> str:
        return self._chat.render([*_QUESTION, *self.exchange([answer], _MARK)], self._schemas)

    def _seam(self, role: str) -> _Seam:
        if role not in self._seams:
            name = {"name": self._schemas[0]["function"]["name"] if self._schemas else "f"} if role == "tool" else {}
            self._seams[role] = self._find_seam({"role": role, "content": _ANSWER} | name)
        return self._seams[role]

    def _find_seam(self, answer: Message) -> _Seam:
        """Split what stands between a marked turn and this answer into the turn's own end and the rest."""
        gap, shown, _ = self._tried(answer).partition(_MARK)[2].partition(_ANSWER)
        if not shown:
            raise no_place_for("tool results" if answer["role"] == "tool" else "further turns")
        stops = [self._markup[token] for token in self._stop_ids if self._markup.get(token, _MARK) in gap]
        if stops:
            closer = min(stops, key=gap.index)
            return _Seam(gap.partition(closer)[0], closer)
        # No stop token stands there. Then a call ends where a plain turn, as the last of a chat, would.
        plain_end = self._last_words({"role": "user", "content": _ANSWER})
        rest_of_turn = commonprefix([gap, self._last_words(answer).removesuffix(plain_end)])
        token = self._any_markup.match(gap, len(rest_of_turn))
        return _Seam(rest_of_turn, token[0] if token and plain_end.strip() else "")

    def _last_words(self, answer: Message) -> str:
        """What follows the mark in a chat that ends just before this answer."""
        turn = self.exchange([answer], _MARK)[0]
        return self._chat.render([*_QUESTION, turn], self._schemas, add_generation_prompt=False).partition(_MARK)[2]


def _shared_start(one: str, other: str) -> str:
    """Without half a tag, since <think>, </think> and <tool_call> begin alike."""
    return re.sub(r"<[^<>]*$", "", commonprefix([one, other]))
