"""SFT examples: a row's replies as the tokens that the policy would have sampled, had it written them.

So RL goes on from the warm-up with no change of format. Rendering the whole chat once would not give these tokens,
since templates rewrite the past: most drop the thinking of earlier turns. Each turn is therefore rendered as the last
of its chat, and cut to what lies between the prompt for a reply and the token that ends it. Between two turns stands
what an episode would put there.
"""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from lora_grpo import escapes
from lora_grpo.addons.sft import rejection_sampling
from lora_grpo.arithmetic import ARITHMETIC
from lora_grpo.data import cells, columns, limits, messages, preview
from lora_grpo.data.chat import CUT, IMAGE, Chat, Message, with_image_marks
from lora_grpo.data.datafiles import Table
from lora_grpo.data.dataset import Prompts
from lora_grpo.data.rows import RowParser
from lora_grpo.data.screening import fits
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import RunError, notice
from lora_grpo.model.loading import Base
from lora_grpo.records import Group, Prompt, Reply

if TYPE_CHECKING:
    from options import Options

_REPLIES = ("response", "completion", "reply", "output", "solution", "answer", "target")  # columns, the best first
_CHATS = ("messages", "conversations", "conversation")
_MARK = "Wq3mark7"  # put after the last message, to find where a template goes on
_ANY_TOOL = {"type": "function", "function": {"name": "f", "description": "?", "parameters": {"properties": {}}}}
_THINK, _THOUGHT = "<think>", "</think>"
_HIDDEN_THOUGHT = f"<{CUT}/think>"  # which no template takes for the end of a thought


class SftExamples:
    """`prompts.load` calls `find_columns`, `why_unfit` and `show_first`. The warm-up's step calls `group`."""

    def __init__(self, base: Base, opts: Options) -> None:
        if opts.environment and opts.prompt_data == ARITHMETIC:
            raise RunError("--mode sft needs --prompt_data with worked episodes, such as a run's trajectories")
        self.reply_columns = (*_REPLIES, opts.response_key)  # the names that a column of replies may have
        self._chat, self._opts, self._stop_ids = Chat(base.tokenizer, base.images, opts), opts, base.stop_ids
        self._markup, self._image_token = base.tokenizer.added_tokens_decoder, base.image_token
        self._over_limit = 0  # rows with more tokens after their prompt than a sampled reply may have

    def find_columns(self, prompt: str, table: Table) -> tuple[str, str]:
        """Those of the prompt and of the reply. A chat that ends in a reply is both, whatever stands beside it."""
        opts = self._opts
        if table.is_rendered:
            return prompt, rejection_sampling.SEQUENCES
        if opts.response_key:
            return prompt, opts.response_key
        is_named = opts.input_key or opts.prompt_template
        for key in [prompt] if is_named else [prompt, *_CHATS]:
            if any(messages.ends_in_reply(cells.get(row, key)) for row in table.sample):
                return key, ""
        return prompt, columns.first_filled(_REPLIES, table.sample)

    def show_first(self, train: Prompts) -> None:
        """Print the tokens that the first row teaches, so that a misreading is seen at once."""
        chat, opts = self._chat, self._opts
        prompt, reply = self.group(train, train.indices[0]).sequences()[0]
        learned = preview.quoted(chat.tokenizer.decode(reply.written(reply.ids)))
        notice(f"The tokens that are learned from {prompt.where}:\n{learned}")
        if self._over_limit:
            notice(
                f"{self._over_limit:,} worked replies are longer than --generate_max_len {opts.generate_max_len}. "
                "They are learned whole, but sampling would cut such replies off."
            )

    def group(self, prompts: Prompts, index: int) -> Group:
        """A row as a group of one episode."""
        (prompt, reply), *branches = [
            (start if start.ids else prompts.with_messages(start, start.messages), sequence)
            for start, sequence in self._sequences(*prompts.unrendered(index))
        ]
        return Group(prompt, [replace(reply, branches=branches)])

    def has_reply(self, prompts: Prompts, index: int) -> bool:
        """Whether `group` can make a row that was not checked at start-up, as a held-out one is not."""
        try:
            return not self.why_unfit(*prompts.unrendered(index))
        except (ValueError, RunError, TemplateError):
            return False

    def why_unfit(self, parser: RowParser, prompt: Prompt) -> str:
        """Why a row is dropped, if it is. Raises ValueError for one that has no reply to learn."""
        chat, opts = self._chat, self._opts
        most = opts.prompt_max_len + opts.generate_max_len
        too_long = f"over the {most} tokens of --prompt_max_len plus --generate_max_len"
        if parser.table.is_rendered:
            rejection_sampling.check(prompt, chat.tokenizer, self._image_token)
        elif not fits(chat, json.dumps(_ending(parser, prompt), ensure_ascii=False), [], 4 * most):
            return too_long  # by far, so it is not worth its tokens
        sequences = self._sequences(parser, prompt)
        if not all(self._fits(start, most - len(reply.ids)) for start, reply in sequences):
            return too_long
        self._over_limit += any(len(reply.ids) > opts.generate_max_len for _, reply in sequences)
        return ""

    def _fits(self, prompt: Prompt, room: int) -> bool:
        """A prompt from trajectories has its tokens already."""
        if prompt.ids:
            return len(prompt.ids) <= room
        return fits(
            self._chat, self._chat.render(prompt.messages, prompt.tools, len(prompt.images)), prompt.images, room
        )

    def _sequences(self, parser: RowParser, prompt: Prompt) -> list[tuple[Prompt, Reply]]:
        """One, unless something that no episode has stands between two turns, such as an image."""
        if parser.table.is_rendered:
            return rejection_sampling.sequences(prompt)
        chat, places = _chat_to_learn(parser, prompt)
        sequences: list[tuple[Prompt, Reply]] = []
        before, open_text = prompt, None  # of the previous turn
        for place in places:
            images = sum(message["content"].count(IMAGE) for message in chat[:place])
            context = replace(prompt, messages=chat[:place], images=prompt.images[:images])
            turn, *answers = chat[len(before.messages) : place] if sequences else [{}]
            if {answer["role"] for answer in answers} in ({"tool"}, {"user"}) and context.images == before.images:
                reply = sequences[-1][1]
                reply.append_observation(self._between(before, turn, answers, open_text))
                reply.messages += answers
            else:
                sequences.append((context, reply := Reply([], [], finished=True, turns=0)))
            ids, open_text = self._turn(context, chat[place])
            reply.add_sampled(ids, [0.0] * len(ids))
            reply.messages.append(chat[place])
            reply.text, reply.turns, before = chat[place]["content"], reply.turns + 1, context
        return sequences

    def _between(self, context: Prompt, turn: Message, answers: list[Message], open_text: str | None) -> list[int]:
        """The tokens from the end of `turn` to the start of the next, with the `answers` of tools or the user."""
        names = [call["function"].get("name", "") for call in turn.get("tool_calls", ())]
        role = answers[0]["role"]
        template = self._for_tools if role == "tool" else self._for_users
        if role == "tool":  # stored results often lack the name of their tool
            answers = [{"name": name} | one for one, name in zip(answers, names + ["f"] * len(answers), strict=False)]
        return template.between(template.render(context, [], answers), role, open_text, self._opts.stop)

    def _turn(self, context: Prompt, turn: Message) -> tuple[list[int], str | None]:
        """Its tokens; and its text too, if one of --stop ends it in place of a token."""
        opening, text = self._text(context, turn) if self._chat.template else ("\n", turn["content"])
        text = text.removeprefix(self._chat.reply_prefix)
        opening += self._chat.reply_prefix
        stop = next((one for one in self._opts.stop if turn["content"].rstrip().endswith(one) and one in text), "")
        if stop:
            text = text.rpartition(stop)[0] + stop

        # Alone, a text would get SentencePiece's opening space. Together, it may merge with the prompt's last token.
        start, ids = self._chat.encode(opening), self._chat.encode(opening + text)
        ids = ids[len(start) :] if ids[: len(start)] == start else self._chat.encode(text)
        if stop:
            return ids, text
        for place, token in enumerate(ids):
            if token in self._stop_ids and token in self._markup:
                return ids[: place + 1], None
        return self._ended(ids, context, turn), None

    def _text(self, context: Prompt, turn: Message) -> tuple[str, str]:
        """The end of the prompt for a reply, and how the template goes on from there with `turn`."""
        *earlier, last = context.messages

        def rendered(*more: Message) -> str:
            chat = [*earlier, last | {"content": last["content"] + _MARK}, *more]
            return self._chat.render(chat, context.tools, len(context.images), not more).partition(_MARK)[2]

        opening, whole = rendered().removesuffix(self._chat.reply_prefix), rendered(turn)
        if _THOUGHT in turn["content"] and _THOUGHT not in whole:  # some drop even the last turn's thinking
            whole = rendered(turn | {"content": turn["content"].replace(_THOUGHT, _HIDDEN_THOUGHT)})
            whole = whole.replace(_HIDDEN_THOUGHT, _THOUGHT)
        header = opening  # what is left of the opening once a reply follows it
        if not whole.startswith(opening):
            header = commonprefix([opening, rendered({"role": "assistant", "content": "?"})])
            header = re.sub(r"<[^<>]*$", "", header)  # <think> and </think> begin alike
        if not whole.startswith(header):
            raise ValueError(
                "the chat template writes this reply so that it does not go on from the prompt, as when a reply "
                "thinks although --chat_template_kwargs turn thinking off"
            )
        text = whole.removeprefix(header).removeprefix(opening.removeprefix(header).strip())
        if opening.rstrip().endswith(_THINK) and _THOUGHT not in text:  # or all of the reply would be a thought
            text = f"\n{_THOUGHT}\n\n{text}"
        return opening, text

    def _ended(self, ids: list[int], context: Prompt, turn: Message) -> list[int]:
        """Where a template ends a turn with no stop token: GLM's is the next speaker's name, a base model's its eos."""
        end = self._chat.tokenizer.eos_token_id
        if self._chat.template:
            answer = {"role": "tool" if turn.get("tool_calls") else "user", "content": "?"}
            closer = self._between(context, turn, [answer], open_text="")[0]
            if closer in self._markup and closer in self._stop_ids:
                end = closer
            elif closer in self._markup and closer in ids[-2:]:  # the stop token stands for it, as in an episode
                ids = ids[: len(ids) - 1 - ids[::-1].index(closer)]
        return [*ids, self._stop_ids[0] if end is None else end]

    @cached_property
    def _for_users(self) -> TurnTemplate:
        return TurnTemplate(self._chat, self._stop_ids, (), has_user_turns=True)

    @cached_property
    def _for_tools(self) -> TurnTemplate:
        return TurnTemplate(self._chat, self._stop_ids, [_ANY_TOOL], has_user_turns=False)


def _ending(parser: RowParser, prompt: Prompt) -> list[Message]:
    """What follows the prompt in its row: the column of replies, or else the end of its chat."""
    key = parser.columns.response
    if not key:
        return parser.question(prompt.row)[1]
    value = parser.nested(prompt.row, key)
    if messages.is_chat(value):
        return messages.read(value).messages
    names_a_choice = key == parser.columns.gold and parser.choices and parser.choices.note  # perhaps by its index
    return [{"role": "assistant", "content": prompt.answer if names_a_choice else cells.as_text(value)}]


def _chat_to_learn(parser: RowParser, prompt: Prompt) -> tuple[list[Message], list[int]]:
    """The whole chat of a prompt's row, and the places of the turns to learn. Raises ValueError if it has none."""
    key = parser.columns.response
    chat = with_image_marks(prompt.messages, len(prompt.images)) + _ending(parser, prompt)
    # A greeting answers nothing, and beside a column of replies, the prompt's own turns are only examples.
    first = len(prompt.messages) if key else [turn["role"] for turn in chat].index("user")
    places = [at for at in range(first, len(chat)) if chat[at]["role"] == "assistant" and "weight" not in chat[at]]
    if not places or not all(chat[at]["content"].strip() or chat[at].get("tool_calls") for at in places):
        raise ValueError(
            f"a reply to learn is {'empty' if places else 'missing'}{key and f' in {key}'} (--response_key names "
            f"the column of replies, among {', '.join(parser.columns.every)})"
        )
    for turn in chat[len(prompt.messages) :]:
        if problem := escapes.lost_backslash(turn["content"]):
            raise ValueError(problem)
    limits.check_row(chat)
    parser.chat.check_shows(chat, ())
    return chat, places
