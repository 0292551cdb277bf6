"""A table's rows to prompts: messages, tools, images and a gold answer, before any chat template."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo import escapes
from lora_grpo.addons import choices
from lora_grpo.addons.sft import rejection_sampling
from lora_grpo.addons.vision import pictures
from lora_grpo.data import cells, columns, golds, limits, messages
from lora_grpo.data.chat import IMAGE, Chat, Message, with_image_marks
from lora_grpo.data.columns import PromptTemplate
from lora_grpo.data.datafiles import Table
from lora_grpo.data.golds import Gold
from lora_grpo.errors import RunError
from lora_grpo.records import Prompt
from lora_grpo.text import read_text

if TYPE_CHECKING:
    from options import Options

_SAMPLE = 100  # the first rows, by which the columns are found


class Reader:
    """How one table is read. `tools` are shown in every prompt, beside a row's own."""

    def __init__(self, table: Table, chat: Chat, opts: Options, tools: Any = ()) -> None:
        self.table, self.chat, self.opts = table, chat, opts
        self._tools, self._system = list(tools), _system_prompt(opts)
        _check_texts(opts)
        readable = (row for index, row in enumerate(table.rows) if index not in table.faults)
        sample = list(islice(readable, _SAMPLE))
        if not sample:
            raise RunError(f"{table.source} has no rows" + (" that can be read" if table.faults else ""))
        self.columns = found = columns.find(table, sample, opts)
        self._template = PromptTemplate(opts.prompt_template)
        if opts.prompt_template:
            self._check_template(sample)
        self.choices = choices.find(table, self.columns, self._template.names)
        self._refuse_rendered(sample)
        self._prompt_columns = self._template.names or list(filter(None, (found.prompt, found.alpaca_input)))
        self.asked_columns = self._prompt_columns + (self.choices.keys if self.choices else [])
        self.used_columns = self._used_columns(sample[0])
        used = {name.lower() for key in self.used_columns for name in (key, key.partition(".")[0])}
        self.unused_columns = [column for column in found.every if column.strip().lower() not in used]

    def read(self, index: int, row: dict[str, Any]) -> tuple[Prompt, Gold]:
        """The prompt has no text or tokens yet. Raises ValueError for a row that makes none."""
        listed = self.choices.of(row) if self.choices else {}
        conversation, ending = self._question(row, listed)
        chat = self._with_system(conversation.messages, row)
        if not self.chat.verbatim:
            chat = [message | {"content": message["content"].replace("\u00a0", " ")} for message in chat]

        for message in chat:
            if problem := escapes.lost_backslash(message["content"]):
                raise ValueError(problem)

        in_column = pictures.sources(cells.get(row, self.columns.images), self.table.folder)
        images = in_column or pictures.sources(conversation.images, self.table.folder)
        marks = sum(message["content"].count(IMAGE) for message in chat)
        if images and marks not in (0, len(images)):
            raise ValueError(f"the prompt has {marks} {IMAGE} marks for {len(images)} images")
        says_something = any(message["content"].strip() for message in chat if message["role"] != "system")
        if not (says_something or images or self.opts.code_makes_prompts):  # its first observation completes the prompt
            raise ValueError(f"the prompt ({', '.join(self._prompt_columns)}) is empty")

        own_tools = messages.tool_schemas(self._nested(row, self.columns.tools))
        if conversation.is_chat or own_tools:
            limits.check_row([chat, own_tools])  # they may have been text in the row
            self.chat.check_shows(chat, own_tools)
        given = {tool["function"]["name"] for tool in self._tools}
        tools = self._tools + [tool for tool in own_tools if tool["function"].get("name") not in given]

        solution = (ending[0]["content"] or ending[0].get("tool_calls")) if ending else None
        value = cells.get(row, self.columns.gold) if self.columns.gold else solution
        gold = golds.read(value, self.table.delimiter)
        if self.choices and self.choices.reading and listed and gold.answer:
            gold = self.choices.gold(listed, gold.answer)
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

    def ending(self, prompt: Prompt) -> list[Message]:
        """What follows the prompt in its row: the column of worked replies, or else the end of its chat."""
        key = self.columns.response
        if not key:
            return self._question(prompt.row, {})[1]
        value = self._nested(prompt.row, key)
        if messages.is_chat(value):
            return messages.read(value).messages
        is_letter = key == self.columns.gold and self.choices and self.choices.reading  # the row may hold its number
        return [{"role": "assistant", "content": prompt.answer if is_letter else cells.as_text(value)}]

    def worked(self, prompt: Prompt) -> tuple[list[Message], list[int]]:
        """The whole chat of a prompt's row, and the places of the turns to learn. Raises ValueError if it has none."""
        chat = with_image_marks(prompt.messages, len(prompt.images)) + self.ending(prompt)
        # A greeting answers nothing, and beside a column of replies, the prompt's own turns are only examples.
        first = len(prompt.messages) if self.columns.response else [turn["role"] for turn in chat].index("user")
        places = [at for at in range(first, len(chat)) if chat[at]["role"] == "assistant" and "weight" not in chat[at]]
        if not places or not all(chat[at]["content"].strip() or chat[at].get("tool_calls") for at in places):
            key, every = self.columns.response, ", ".join(self.columns.every)
            raise ValueError(
                f"a reply to learn is {'empty' if places else 'missing'}{key and f' in {key}'} (--response_key names "
                f"the column of replies, among {every})"
            )
        for turn in chat[len(prompt.messages) :]:
            if problem := escapes.lost_backslash(turn["content"]):
                raise ValueError(problem)
        limits.check_row(chat)
        self.chat.check_shows(chat, ())
        return chat, places

    def _used_columns(self, row: dict[str, Any]) -> list[str]:
        found = self.columns
        used = [*self.asked_columns, found.gold, found.response, found.images]
        if not self._system:
            used.append(found.system)
        if messages.tool_schemas(cells.get(row, found.tools)):
            used.append(found.tools)
        used.append(columns.named(["data_source"], found.every))
        used.append(columns.named([rejection_sampling.SEQUENCES], found.every))
        return list(dict.fromkeys(filter(None, used)))

    def stored_question(self, row: dict[str, Any]) -> str:
        """The last thing asked in the prompt's column, whatever the flags add to it."""
        with suppress(ValueError, IndexError):  # with --prompt_template, the column may hold anything
            chat = messages.read(cells.get(row, self.columns.prompt)).messages
            asked = [message["content"] for message in chat if message["role"] != "assistant"]
            return asked[-1].replace("\u00a0", " ")
        return ""

    def _nested(self, row: dict[str, Any], column: str) -> Any:
        value = cells.get(row, column)
        return value if isinstance(self.table.rows, list) else cells.without_nulls(value)

    def _question(self, row: dict[str, Any], listed: dict[str, str]) -> tuple[messages.Conversation, list[Message]]:
        """What the model is asked, and the replies that the row's chat ends with, which it must never see."""
        column = self.columns.prompt
        if self._template.names:  # a chat that it names keeps its earlier turns
            column = next((name for name in self._template.names if messages.is_chat(cells.get(row, name))), "")
        conversation = messages.read(self._nested(row, column))
        chat, ending = conversation.messages, list[Message]()
        while chat and chat[-1]["role"] == "assistant":
            ending.insert(0, chat.pop())
        if not any(message["role"] == "user" for message in chat):
            chat.append({"role": "user", "content": ""})

        last = [message for message in chat if message["role"] == "user"][-1]
        if self._template.names:
            values = {name: cells.as_text(cells.get(row, name)) for name in self._template.names}
            if column:
                values[column] = last["content"]
            if self.choices and listed:
                values[columns.named(self.choices.keys, self._template.names)] = choices.lettered(listed)
            is_empty = not any(value.strip() for value in values.values())
            last["content"] = "" if is_empty else self._template.fill(values)
        else:
            if about := cells.as_text(cells.get(row, self.columns.alpaca_input)).strip():
                last["content"] += f"\n\n{about}"
            if listed and last["content"] and not choices.are_in(last["content"], listed):
                last["content"] += f"\n{choices.lettered(listed)}"
        return conversation, ending

    def _with_system(self, chat: list[Message], row: dict[str, Any]) -> list[Message]:
        """The flag's system prompt, else the chat's own, else the column's."""
        rest = [message for message in chat if message["role"] != "system"]
        system = self._system
        if not system and len(rest) == len(chat):
            system = cells.as_text(cells.get(row, self.columns.system)).strip()
        return [{"role": "system", "content": system}, *rest] if system else chat

    def _check_template(self, sample: list[dict[str, Any]]) -> None:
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
        if name and (needs_answers(self.opts) or rf"\boxed{{{name}}}" in self.opts.prompt_template):
            raise RunError(
                f"--prompt_template shows the model its gold answer, the column {name} of {self.table.source}. "
                f"For the text itself, write {{{{{name}}}}}; if another column is the gold answer, set --label_key."
            )

    def _refuse_rendered(self, sample: list[dict[str, Any]]) -> None:
        """A few rows that look rendered are only text about chats."""
        rendered = 0
        for row in sample:
            with suppress(ValueError, TypeError, RecursionError):  # a bad row is named later
                conversation, _ = self._question(row, {})
                rendered += self.chat.is_rendered(conversation.messages[-1]["content"])
        if rendered > len(sample) / 2:
            raise RunError(
                f"{self.table.source}: the prompts have been through a chat template already, and would get a second "
                "one. --chat_template none takes them as they stand."
            )


def needs_answers(opts: Options) -> bool:
    if opts.mode == "sft":  # only its evaluation reads them
        return False
    if not opts.rewards:
        return not (opts.teacher or opts.code_makes_prompts)
    return opts.has_reward("accuracy")


def _check_texts(opts: Options) -> None:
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
