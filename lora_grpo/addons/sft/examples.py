"""SFT examples: a row's replies as the tokens that the policy would have sampled, had it written them.

So RL goes on from the warm-up with no change of format. Rendering the whole chat once would not give these tokens,
since templates rewrite the past: most drop the thinking of earlier turns. `data/turns.py` gives the tokens of each
turn, and those that an episode would put between two. This file finds which of a row's turns are learned.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from lora_grpo import escapes
from lora_grpo.addons.sft import rejection_sampling
from lora_grpo.arithmetic import ARITHMETIC
from lora_grpo.data import cells, columns, limits, messages, preview, repairs
from lora_grpo.data.chat import IMAGE, THOUGHT_NAMES, Chat, with_image_marks
from lora_grpo.data.columns import Columns
from lora_grpo.data.datafiles import Table
from lora_grpo.data.dataset import Prompts
from lora_grpo.data.rows import RowParser
from lora_grpo.data.screening import fits
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import RunError, notice
from lora_grpo.model.loading import Base
from lora_grpo.records import Group, Message, Prompt, Reply

if TYPE_CHECKING:
    from options import Options

_WORKED = ("response", "completion", "reply", "output")
_REPLIES = (*_WORKED, "solution", "answer", "target")  # columns, the best first
_CHATS = ("messages", "conversations", "conversation")
_VERDICTS = ("label", "kto_tag")  # in KTO's data, false for a bad example
# Columns by which other trainers mask tokens, or show the model more than text and images.
_NOT_HONOURED = ("completion_mask", "assistant_masks", "videos", "audios", "objects", "documents")


class SftExamples:
    """`prompts.load` calls `find_columns`, `why_unfit` and `show_first`. The warm-up's step calls `group`."""

    def __init__(self, base: Base, opts: Options) -> None:
        if opts.environment and opts.prompt_data == ARITHMETIC:
            raise RunError("--mode sft needs --prompt_data with worked episodes, such as a run's trajectories")
        self.reply_columns = (*_REPLIES, opts.response_key)  # the names that a column of replies may have
        self._chat, self._opts, self._image_token = Chat(base.tokenizer, base.images, opts), opts, base.image_token
        self._template = TurnTemplate(self._chat, base.stop_ids)
        self._over_limit = 0  # rows with more tokens after their prompt than a sampled reply may have

    def find_columns(self, found: Columns, table: Table) -> Columns:
        """The table's columns with those of the reply, and of the marks that leave a row out."""
        if table.is_rendered:
            return replace(found, response=rejection_sampling.SEQUENCES)
        opts = self._opts
        prompt, response = self._prompt_and_reply(found.prompt, table)
        unused = [name for name in found.every if name not in (prompt, response, opts.label_key)]
        _refuse_unread_columns(table, unused, is_guessed=bool(response) and not opts.response_key)
        marks = [name for name in unused if _is_mark(name, table, response)]
        gold = "" if columns.named([found.gold], marks) else found.gold
        return replace(found, prompt=prompt, response=response, gold=gold, marks=marks)

    def _prompt_and_reply(self, prompt: str, table: Table) -> tuple[str, str]:
        """Chats that end in a reply are both, whatever stands beside them, but for TRL's `prompt` and `completion`."""
        opts = self._opts
        if opts.response_key:
            return prompt, opts.response_key
        response = columns.first_filled(_REPLIES, table.sample)
        is_named = opts.input_key or opts.prompt_template
        for key in [prompt] if is_named else [prompt, *_CHATS]:
            ended = sum(messages.ends_in_reply(cells.get(row, key)) for row in table.sample)
            needed = len(table.sample) / 2 if response in _WORKED else 0
            if ended > needed and not _is_trls_pair(key, response):
                return key, ""
        return prompt, response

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
        parser, row = prompts.unrendered(index)
        if parser.table.is_rendered:
            sequences = rejection_sampling.sequences(row)
        else:
            sequences = self._sequences(parser, row, _ending(parser, row))
            sequences = [(prompts.with_messages(start, start.messages), reply) for start, reply in sequences]
        (prompt, reply), *branches = sequences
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
            sequences = rejection_sampling.sequences(prompt)
        else:
            if mark := _marked_out(prompt.row, parser.columns.marks):
                return f"whose {mark} says not to learn them"
            ending = _ending(parser, prompt)
            if not fits(chat, json.dumps(ending, ensure_ascii=False), [], 4 * most):
                return too_long  # by far, so it is not worth its tokens
            sequences = self._sequences(parser, prompt, ending)
        if not sequences:
            return "whose every reply is marked not to be learned"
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

    def _sequences(self, parser: RowParser, prompt: Prompt, ending: list[Message]) -> list[tuple[Prompt, Reply]]:
        """One, unless something that no episode has stands between two turns, such as an image."""
        chat, places = _chat_to_learn(parser, prompt, ending)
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
            ids, open_text = self._template.as_sampled(context, chat[place], self._opts.stop)
            reply.add_sampled(ids, [0.0] * len(ids))
            reply.messages.append(chat[place])
            reply.text, reply.turns, before = chat[place]["content"], reply.turns + 1, context
        return sequences

    def _between(self, context: Prompt, turn: Message, answers: list[Message], open_text: str | None) -> list[int]:
        """The tokens from the end of `turn` to the start of the next, with the `answers` of tools or the user."""
        names = [call["function"].get("name", "") for call in turn.get("tool_calls", ())]
        role, template = answers[0]["role"], self._template
        if role == "tool":  # stored results often lack the name of their tool
            answers = [{"name": name} | one for one, name in zip(answers, names + ["f"] * len(answers), strict=False)]
        return template.between(template.render(context, [], answers), role, open_text, self._opts.stop)


def _is_trls_pair(prompt: str, response: str) -> bool:
    return (prompt.lower(), response.lower()) == ("prompt", "completion")


def _is_mark(name: str, table: Table, response: str) -> bool:
    """Whether a column says if its row is learned. A `label` of 0 or 1 is a class, unless it is beside a completion."""
    if name.lower() in messages.MARKS:
        return True
    values = {str(value).lower() for row in table.sample if (value := row.get(name)) is not None}
    is_verdict = response.lower() == "completion" or name.lower() == "kto_tag"
    allowed = {"true", "false", "0", "1"} if is_verdict else {"true", "false"}
    return name.lower() in _VERDICTS and bool(values) and values <= allowed


def _marked_out(row: dict[str, Any], marks: list[str]) -> str:
    """The column that says not to learn this row, if one does."""
    for name in marks:
        if cells.as_text(row.get(name)) and not (is_learned := messages.as_switch(row[name])):
            if is_learned is None:
                raise ValueError(
                    f"its {name} is {row[name]!r:.40}, but a row is learned (1) or not (0). If the column means "
                    "something else, rename it"
                )
            return name
    return ""


def _refuse_unread_columns(table: Table, unused: list[str], is_guessed: bool) -> None:
    """Stop at a column that another trainer would have used. `is_guessed` says that no flag named the replies."""
    for name in unused:
        may_matter = name.lower() in _NOT_HONOURED or (is_guessed and name.lower() in THOUGHT_NAMES)
        if may_matter and any(cells.parsed(row.get(name)) for row in table.sample):
            way_on = "Remove the column to train without it."
            if name.lower() in THOUGHT_NAMES:
                way_on = "Put it in the reply's message to learn it, or name the replies alone with --response_key."
            raise RunError(f"{table.source}: the column {name} may change what is learned, and is not read. {way_on}")


def _ending(parser: RowParser, prompt: Prompt) -> list[Message]:
    """What follows the prompt in its row: the column of replies, or else the end of its chat."""
    key, row = parser.columns.response, prompt.row
    conversation, ending = parser.question(row)
    doubt = conversation.doubt
    if not key:
        if not ending and (beside := columns.first_filled(_WORKED, [row])):
            doubt = f"its reply is in {beside}, but other rows' chats end in theirs. Set --response_key, or mend it"
    elif ending and (not parser.opts.response_key or _is_trls_pair(parser.columns.prompt, key)):
        doubt = f"its prompt ends in a turn of the assistant, which {key} would go on with. Join the two in {key}"
    elif messages.is_reply(value := parser.nested(row, key)):
        reply = parser.read([value] if isinstance(value, dict) else value)
        ending, doubt = reply.messages, doubt or reply.doubt
        asked = conversation.messages
        if ending[: len(asked)] == asked:  # preference data repeats the prompt
            ending = ending[len(asked) :]
    else:
        names_a_choice = key == parser.columns.gold and parser.choices and parser.choices.note  # perhaps by its index
        ending = [{"role": "assistant", "content": prompt.answer if names_a_choice else cells.as_text(value)}]
    if doubt:
        raise ValueError(doubt)
    return ending


def _chat_to_learn(parser: RowParser, prompt: Prompt, ending: list[Message]) -> tuple[list[Message], list[int]]:
    """The whole chat of a prompt's row, and the places of the turns to learn. Raises ValueError if it has no reply."""
    key, asked = parser.columns.response, with_image_marks(prompt.messages, len(prompt.images))
    for turn in ending:
        if problem := escapes.lost_backslash(turn["content"]):
            raise ValueError(problem)
    if any("tool_calls" in turn for turn in (*asked, *ending)) and parser.chat.calls_a_turn == 1:
        asked, ending = repairs.one_call_a_turn(asked), repairs.one_call_a_turn(ending)  # as this model would call
    chat = asked + ending
    # A greeting answers nothing, and beside a column of replies, a chat's own turns are only examples.
    first = len(asked) if key and prompt.is_chat else [turn["role"] for turn in chat].index("user")
    replies = [at for at in range(first, len(chat)) if chat[at]["role"] == "assistant"]
    places = [at for at in replies if "weight" not in chat[at]]
    if not replies or not all(chat[at]["content"].strip() or chat[at].get("tool_calls") for at in places):
        raise ValueError(
            f"a reply to learn is {'empty' if places else 'missing'}{key and f' in {key}'} (--response_key names "
            f"the column of replies, among {', '.join(parser.columns.every)})"
        )
    limits.check_row(chat)
    return chat, places
