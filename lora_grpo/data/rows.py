"""A table's rows to prompts: messages, tools, images and a gold answer, before any chat template.

`RowParser.parse` is the whole way for one row. A fault of one row is a ValueError, which --skip_bad_rows can pass over.
A fault of the flags or of the whole table is a RunError, and is raised when the parser is made.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lora_grpo import escapes
from lora_grpo.data import cells, columns, golds, limits, messages
from lora_grpo.data.chat import IMAGE, Chat
from lora_grpo.data.columns import Columns, PromptTemplate
from lora_grpo.data.datafiles import Table
from lora_grpo.data.golds import Gold
from lora_grpo.errors import RunError
from lora_grpo.records import Message, Prompt, Source
from lora_grpo.text import read_text

if TYPE_CHECKING:
    from options import Options

Row = dict[str, Any]


@dataclass(frozen=True)
class Needs:
    """What a run asks of its rows."""

    prompt: bool  # a whole one; not so where the user's code makes it, from any column or from none
    answer: bool  # one that `accuracy` can compare a reply with
    unambiguous_answer: bool  # some reward will read whatever answer there is


class MultipleChoice(Protocol):
    """How a table's choices stand in its prompts, and how its gold answers name one."""

    keys: list[str]  # the columns of the choices
    note: str  # how the gold answers are read, for start-up to say; empty if they name no choice

    def lettered(self, row: Row) -> str:
        """The row's choices, a line each; empty if it has none."""

    def added_to(self, question: str, row: Row) -> str:
        """The question with the row's choices."""

    def resolved(self, gold: Gold, row: Row) -> Gold:
        """The choice that `gold` names. Raises ValueError if it names none."""


class RowParser:
    """How the rows of one table become prompts. `tools` are shown in every prompt, beside a row's own."""

    def __init__(
        self,
        table: Table,
        found: Columns,
        chat: Chat,
        opts: Options,
        needs: Needs,
        tools: Sequence[dict[str, Any]] = (),
        choices: MultipleChoice | None = None,
    ) -> None:
        self.table, self.columns, self.chat = table, found, chat
        self.opts, self.needs, self.choices = opts, needs, choices
        self._tools, self._system = list(tools), _system_prompt(opts)
        self._template = PromptTemplate(opts.prompt_template)
        self._kwargs_column = columns.named(["chat_template_kwargs"], found.every)
        _check_texts(opts)
        if opts.prompt_template:
            self._check_template(table.sample)
        self._refuse_rendered(table.sample)

        self._prompt_columns = self._template.names or list(filter(None, (found.prompt, found.alpaca_input)))
        self.asked_columns = self._prompt_columns + (choices.keys if choices else [])  # those that make the question
        self.used_columns = self._used_columns(table.sample[0])
        used = {name.lower() for key in self.used_columns for name in (key, key.partition(".")[0])}
        self.unused_columns = [column for column in found.every if column.strip().lower() not in used]

    def parse(self, index: int, row: Row) -> tuple[Prompt, Gold]:
        """The prompt has no text or tokens yet. Raises ValueError for a row that makes none."""
        conversation, ending = self.question(row)
        chat = self._with_system(conversation.messages, row)
        if not self.chat.verbatim:
            chat = [message | {"content": message["content"].replace("\u00a0", " ")} for message in chat]
        for message in chat:
            if problem := escapes.lost_backslash(message["content"]):
                raise ValueError(problem)

        images = self._images(cells.get(row, self.columns.images)) or self._images(conversation.images)
        marks = sum(message["content"].count(IMAGE) for message in chat)
        if images and marks not in (0, len(images)):
            raise ValueError(f"the prompt has {marks} {IMAGE} marks for {len(images)} images")
        says_something = any(message["content"].strip() for message in chat if message["role"] != "system")
        if self.needs.prompt and not (says_something or images):
            raise ValueError(f"the prompt ({', '.join(self._prompt_columns)}) is empty")

        own_tools = messages.tool_schemas(self.nested(row, self.columns.tools))
        if conversation.is_chat or own_tools:
            limits.check_row([chat, own_tools])  # they may have been text in the row
        if self._kwargs_column:
            self._check_template_kwargs(row)
        given = {tool["function"]["name"] for tool in self._tools}
        tools = self._tools + [tool for tool in own_tools if tool["function"].get("name") not in given]

        gold = self._gold(row, ending)
        return Prompt(
            index=index,
            where=self.table.where(index),
            text="",
            ids=[],
            bare_ids=[],
            images=images,
            answer=gold.answer,
            row=row,
            messages=chat,
            tools=tools,
            is_chat=conversation.is_chat,
            source=cells.as_text(cells.get(row, "data_source")) or self.table.name,
            alternatives=gold.alternatives,
        ), gold

    def question(self, row: Row) -> tuple[messages.Conversation, list[Message]]:
        """What the model is asked, and the replies that the row's chat ends with, which it must never see."""
        column = self.columns.prompt
        if self._template.names:  # a chat that it names keeps its earlier turns
            column = next((name for name in self._template.names if messages.is_chat(cells.get(row, name))), "")
        conversation = self.read(self.nested(row, column))
        if earlier := self._history(row, conversation):
            conversation = replace(earlier, messages=earlier.messages + conversation.messages, is_chat=False)
        chat, ending = conversation.messages, list[Message]()
        while chat and chat[-1]["role"] == "assistant":
            ending.insert(0, chat.pop())
        if not any(message["role"] == "user" for message in chat):
            chat.append({"role": "user", "content": ""})

        last = [message for message in chat if message["role"] == "user"][-1]
        if self._template.names:
            last["content"] = self._filled_template(row, {column: last["content"]} if column else {})
            return conversation, ending
        if about := cells.as_text(cells.get(row, self.columns.alpaca_input)).strip():
            last["content"] += f"\n\n{about}"
        if self.choices and last["content"]:
            last["content"] = self.choices.added_to(last["content"], row)
        return conversation, ending

    def read(self, value: Any) -> messages.Conversation:
        """A cell's chat, for this run's template."""
        conversation = messages.read(value)
        if conversation.is_chat and self.chat.wraps_results:
            conversation.messages = messages.unwrapped(conversation.messages)
        return conversation

    def nested(self, row: Row, column: str) -> Any:
        """A cell that may hold objects, without the nulls that Parquet pads them with."""
        value = cells.get(row, column)
        return value if isinstance(self.table.rows, list) else cells.without_nulls(value)

    def stored_question(self, row: Row) -> str:
        """The last thing asked in the prompt's column, whatever the flags add to it."""
        with suppress(ValueError, IndexError):  # with --prompt_template, the column may hold anything
            chat = messages.read(cells.get(row, self.columns.prompt)).messages
            asked = [message["content"] for message in chat if message["role"] != "assistant"]
            return asked[-1].replace("\u00a0", " ")
        return ""

    def _history(self, row: Row, conversation: messages.Conversation) -> messages.Conversation | None:
        """The turns before a question that is plain text, unless --prompt_template shows their column itself."""
        column = self.columns.history
        if not column or conversation.is_chat or columns.named([column], self._template.names):
            return None
        earlier = messages.history(self.nested(row, column))
        return earlier if earlier.messages else None

    def _check_template_kwargs(self, row: Row) -> None:
        """TRL lets each row set the template's variables. Here the run sets them for all."""
        own = cells.without_nulls(cells.parsed(row.get(self._kwargs_column)))
        if isinstance(own, dict) and not own.items() <= self.chat.kwargs.items():
            raise ValueError(
                f"its {self._kwargs_column} are not the run's: give --chat_template_kwargs '{cells.as_text(own)}'"
            )

    def _filled_template(self, row: Row, in_place: dict[str, str]) -> str:
        """--prompt_template with the row's cells, or the texts `in_place` of some. Empty if all of them are."""
        values = {name: cells.as_text(cells.get(row, name)) for name in self._template.names} | in_place
        if self.choices and (lettered := self.choices.lettered(row)):
            values[columns.named(self.choices.keys, self._template.names)] = lettered
        return self._template.fill(values) if any(value.strip() for value in values.values()) else ""

    def _images(self, value: Any) -> list[Source]:
        """The images in a cell. For a text model only their number counts, since `Chat.render` refuses any."""
        if self.chat.images:
            return self.chat.images.sources(value, self.table.folder)
        listed = cells.parsed(value) or []
        return listed if isinstance(listed, list) else [listed]

    def _gold(self, row: Row, ending: list[Message]) -> Gold:
        """From the column of answers, or else from the reply that the row's chat ends with."""
        value = None
        if self.columns.gold:
            value = cells.get(row, self.columns.gold)
        elif ending:
            value = ending[0]["content"] or ending[0].get("tool_calls")
        gold = golds.read(value, self.table.doubt_answer)
        return self.choices.resolved(gold, row) if self.choices else gold

    def _with_system(self, chat: list[Message], row: Row) -> list[Message]:
        """The flag's system prompt, else the chat's own, else the column's."""
        rest = [message for message in chat if message["role"] != "system"]
        system = self._system
        if not system and len(rest) == len(chat):
            system = cells.as_text(cells.get(row, self.columns.system)).strip()
        return [{"role": "system", "content": system}, *rest] if system else chat

    def _used_columns(self, row: Row) -> list[str]:
        found = self.columns
        used = [*self.asked_columns, found.gold, found.response, *found.marks, found.images]
        if messages.history(cells.get(row, found.history)).messages:
            used.append(found.history)
        if not self._system:
            used.append(found.system)
        if messages.tool_schemas(cells.get(row, found.tools)):
            used.append(found.tools)
        used.append(columns.named(["data_source"], found.every))
        return list(dict.fromkeys(filter(None, used)))

    def _check_template(self, sample: list[Row]) -> None:
        """--prompt_template must name columns that exist, and must not give the answer away."""
        names, every = self._template.names, ", ".join(self.columns.every)
        if not names:
            raise RunError(f"--prompt_template names no column of {self.table.source} ({every}): write one as {{name}}")
        for name in names:
            if not columns.named([name], self.columns.every) and all(cells.get(row, name) is None for row in sample):
                raise RunError(
                    f"--prompt_template names {{{name}}}, but the columns of {self.table.source} are: {every}. "
                    f"For the text itself, write {{{{{name}}}}}."
                )
        name = columns.named([self.columns.gold], names)  # a user's own reward may show it, as a puzzle's target
        if name and (self.needs.answer or rf"\boxed{{{name}}}" in self.opts.prompt_template):
            raise RunError(
                f"--prompt_template shows the model its gold answer, the column {name} of {self.table.source}. "
                f"For the text itself, write {{{{{name}}}}}; if another column is the gold answer, set --label_key."
            )

    def _refuse_rendered(self, sample: list[Row]) -> None:
        """Stop if most prompts have been through a chat template. A few that look so are only text about chats."""
        rendered = 0
        for row in sample:
            with suppress(ValueError, TypeError, RecursionError):  # a bad row is named later
                conversation, _ = self.question(row)
                rendered += self.chat.is_rendered(conversation.messages[-1]["content"])
        if rendered > len(sample) / 2:
            raise RunError(
                f"{self.table.source}: the prompts have been through a chat template already, and would get a second "
                "one. --chat_template none takes them as they stand."
            )


def _check_texts(opts: Options) -> None:
    """A shell or a config file may have read a backslash otherwise than the user meant, in every prompt."""
    for flag in ("system_prompt", "prompt_template", "reply_prefix"):
        text = getattr(opts, flag)
        if problem := escapes.lost_backslash(text):
            raise RunError(f"--{flag}: {problem}")
        if flag != "system_prompt" and "\n" not in text and re.search(r"\\n(?![a-z])", text):  # \neq is LaTeX
            raise RunError(
                rf"--{flag} holds a backslash and an n, and no new line. For one, bash needs $'...\n...'. "
                r"Beside a real new line, \n stays as it is."
            )


def _system_prompt(opts: Options) -> str:
    if not opts.system_prompt_file:
        return opts.system_prompt
    if opts.system_prompt:
        raise RunError("--system_prompt and --system_prompt_file say the same thing twice: drop one")
    text = read_text(Path(opts.system_prompt_file), "--system_prompt_file").strip()
    if not text:
        raise RunError(f"--system_prompt_file {opts.system_prompt_file} is empty")
    return text
