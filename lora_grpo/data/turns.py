"""What a chat template puts between two turns of the policy, and how it writes a call.

Templates rewrite the past: they drop earlier thinking, and move the system text. So no sampled turn is ever rendered
again. A stand-in that ends in a mark takes its place, and what the template writes after the mark is all that is
tokenised. The *answers* to a turn are the messages that follow it: tool results, or an observation as a user's turn.

Episodes and the warm-up's examples share this, so that both put the same tokens there. A plain run does not import it.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from jinja2 import TemplateError

from lora_grpo.data import tool_calls
from lora_grpo.data.chat import CUT, Chat
from lora_grpo.data.tool_calls import Call, Message, ParsedMessage, Schema
from lora_grpo.errors import RunError, first_line
from lora_grpo.grading.thinking import conclusion
from lora_grpo.records import Prompt

_MARK = "Kx4endOfTurn9"
_ANSWER = "Kx4answer9"
_NAME = "Kx4name9"
_QUESTION = [{"role": "user", "content": "?"}]
_ADVICE = "Give a --chat_template that has, such as examples/tools.jinja for ChatML models."


@dataclass(frozen=True)
class _Seam:
    """What follows the mark before the answers to that turn."""

    rest_of_turn: str  # the end of a call's syntax, which the policy has written in its own way
    closer: str  # the token that ends the turn, if the template has one


class TurnTemplate:
    """A chat template, tried once. It refuses one that cannot hold the run's episodes."""

    def __init__(self, chat: Chat, stop_ids: Sequence[int], schemas: Sequence[Schema], has_user_turns: bool) -> None:
        self._chat, self._schemas = chat, schemas
        added = [token.content for token in chat.tokenizer.added_tokens_decoder.values()]
        self._markup = [token for token in added if len(token.strip()) > 1]
        self._any_markup = re.compile("|".join(map(re.escape, self._markup)) or "(?!)")
        self._stops = [chat.tokenizer.decode([token]) for token in stop_ids]
        self._writes_calls = self._writes_several_calls = True
        self._described = getattr(chat.tokenizer, "response_template", None)
        self._format = None if self._described else tool_calls.TAGGED
        self._seams: dict[str, _Seam] = {}
        self._call = ('<tool_call>\n{"name": "', '", "arguments": ')  # what stands before and after a call's name
        try:
            if has_user_turns:
                self._seams["user"] = self._find_seam({"role": "user", "content": _ANSWER})
            if schemas:
                self._try_tools()
        except TemplateError as error:
            kind = "tool results" if schemas else "further turns"
            raise RunError(f"the chat template has no place for {kind} ({first_line(error)}). {_ADVICE}") from error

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
        if not results:
            return [{"role": "assistant", "content": content}, *answers]
        requests = []
        for number, result in enumerate(results, 1):
            name, left = result["name"], len(results) - number
            call_id = f"call{left:05d}"  # Mistral's templates want nine characters, and write them after the mark
            function = {"name": name, "arguments": {} if left else {"value": content}}
            requests.append({"type": "function", "id": call_id, "function": function})
            result["tool_call_id"] = call_id
        if not self._writes_several_calls:
            requests = requests[-1:]
        words = "" if self._writes_calls else content
        return [{"role": "assistant", "content": words, "tool_calls": requests}, *answers]

    def guarded(self, messages: Sequence[Message]) -> list[Message]:
        """`Chat` guards special tokens. A tool must not forge `</tool_response>` either, which is often not one."""
        return [
            one | {key: self._as_text(one[key]) for key in ("name", "content")} if one["role"] == "tool" else one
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
            raise RunError(f"{prompt.where}: the --chat_template refuses a later turn: {first_line(error)}") from error

    def between(self, rendered: str, role: str, open_text: str | None, stop_texts: Sequence[str]) -> list[int]:
        """The tokens of `rendered` that follow the marked turn, whose answers have this role.

        `open_text` is the policy's turn if a stop string ended it, and None if a stop token did. That token
        stands for the template's own, which may differ: gpt-oss writes <|return|> where its template has <|end|>.
        """
        seam = self._seams[role]
        text = rendered.partition(_MARK)[2].removeprefix(seam.rest_of_turn)
        if seam.closer and (open_text is None or open_text.endswith(seam.closer)):
            return self._chat.encode(text)[1:]  # alone, the rest would get SentencePiece's opening space
        for stop in stop_texts:
            space, found, rest = text.partition(stop)
            if found and not space.strip() and (open_text or "").endswith(stop):  # the policy has begun the answer
                return self._chat.encode(rest)
        return self._chat.encode(text)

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

    def _as_text(self, text: str) -> str:
        return self._any_markup.sub(lambda token: token[0][0] + CUT + token[0][1:], text)

    # What follows is found out once, by trying the template.

    def _try_tools(self) -> None:
        """Have the template write a call, and find the `Format` that reads it back."""
        name = self._schemas[0]["function"]["name"]
        if self._chat.render(_QUESTION, self._schemas) == self._chat.render(_QUESTION):
            raise RunError(f"the chat template has no place for tools. {_ADVICE}")
        result = {"role": "tool", "name": name, "content": _ANSWER}
        self._writes_calls = _MARK in self._tried(result)
        try:
            self._writes_several_calls = _MARK in self._tried(result, result)  # gpt-oss's drops all but the first
        except TemplateError:  # Llama's refuses them
            self._writes_several_calls = False
        self._seams["tool"] = seam = self._find_seam(result)
        if not self._writes_calls:
            return
        head = self._tried(result).partition(_MARK)[0]
        prompt = self._chat.render(_QUESTION, self._schemas).removesuffix(self._chat.reply_prefix)
        prompt = re.sub(r"<[^<>]*$", "", commonprefix([head, prompt]))  # <think> and <tool_call> begin alike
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

    def _tried(self, *answers: Message) -> str:
        return self._chat.render([*_QUESTION, *self.exchange(answers, _MARK)], self._schemas)

    def _find_seam(self, answer: Message) -> _Seam:
        """Split what stands between a marked turn and this answer into the turn's own end and the rest."""
        gap, shown, _ = self._tried(answer).partition(_MARK)[2].partition(_ANSWER)
        if not shown:
            kind = "tool results" if answer["role"] == "tool" else "further turns"
            raise RunError(f"the chat template has no place for {kind}. {_ADVICE}")
        stops = [token for token in self._stops if token in self._markup and token in gap]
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
