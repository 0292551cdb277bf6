"""Rows to prompts: which columns hold what, the chat template, their order, and the built-in task."""

import ast
import json
import math
import random
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import answers
import datafiles
from _lora_grpo.data.chat import Chat, with_image_marks
from datafiles import Table
from errors import RunError, first_line, notice
from options import ARITHMETIC, Options
from vision import Images, Source

_COLUMNS = {
    "input_key": ("prompt", "question", "problem", "messages"),
    "label_key": ("reward_model.ground_truth", "answer", "solution", "label"),
    "images_key": ("images", "image"),
}
_LIGHTRFT_RULES = ("geo3k_rule", "gsm8k_rule")  # its `label` names a reward, not an answer


@dataclass(eq=False)
class Prompt:
    index: int  # row of the data
    where: str
    text: str  # with the chat template applied
    ids: list[int]  # as the model reads them
    bare_ids: list[int]  # with one placeholder an image, as SGLang wants them
    images: list[Source]
    answer: str
    row: dict[str, Any]
    messages: list[dict[str, Any]] = field(default_factory=list)  # the chat that `text` was rendered from
    tools: list[dict[str, Any]] = field(default_factory=list)  # the schemas that `text` shows
    is_chat: bool = False  # the data holds messages, not a string
    source: str = ""  # the row's `data_source`, else the name of its data set
    alternatives: tuple[str, ...] = ()  # where the row lists several right answers, each of them


class Prompts:
    """One data set. Every row is checked at start-up, but tokens and pixels are made on demand."""

    def __init__(
        self,
        table: Table,
        tokenizer: Any,
        images: Images | None,
        opts: Options,
        limit: int | None,
        tools: Sequence[Any] = (),
    ) -> None:
        self.chat, self._tools, self._blank = Chat(tokenizer, images, opts), list(tools), bool(opts.environment)
        self.name, self._table, self._tokenizer, self._images = table.name, table, tokenizer, images
        self._system, self._columns = opts.system_prompt, table.columns
        if not len(table.rows):
            raise RunError(f"{table.source} has no rows")
        sample = list(islice(table.rows, 100))
        self.lightrft = _field(sample[0], "extra_info.label") in _LIGHTRFT_RULES
        self._keys = {flag: self._column(flag, getattr(opts, flag), sample) for flag in _COLUMNS}
        self.missing_answer = ""  # what to say about the first row without a gold answer
        self.indices: list[int] = []  # the rows that are kept
        self.first_with_image: int | None = None
        self._keep_those_that_fit(islice(enumerate(table.rows), limit), opts)

    def __getitem__(self, index: int) -> Prompt:
        row, where = self._table.rows[index], self._table.where(index)
        text, sources, answer = self._read(index, row)
        asked = _field(row, self._keys["input_key"])
        messages = _messages(asked, self._system)[0]
        while messages[-1]["role"] == "assistant":
            messages.pop()
        source, is_chat = str(row.get("data_source") or self.name), isinstance(_from_text(asked), list)
        prompt = Prompt(index, where, text, [], [], sources, answer, row, [], self._tools, is_chat, source)
        return self.with_messages(prompt, with_image_marks(messages, len(sources)))

    def with_messages(self, prompt: Prompt, messages: list[dict[str, Any]]) -> Prompt:
        """The same row, images and tools under another chat."""
        text = self.chat.render(messages, prompt.tools, len(prompt.images))
        ids = bare_ids = self.chat.encode_prompts([text], bool(prompt.images))[0]
        if self._images and prompt.images:
            ids = self._images.inputs(text, prompt.images)["input_ids"][0].tolist()
        return replace(prompt, text=text, ids=ids, bare_ids=bare_ids, messages=messages)

    def order(self, opts: Options, position: int = 0) -> "Order":
        return Order(self.indices, opts.num_episodes, opts.seed, not opts.no_shuffle, position)

    def ordering(self, opts: Options) -> dict[str, Any]:
        """All that a saved position in these prompts depends on."""
        digest = zlib.crc32(json.dumps([self.indices, self.question(self.indices[0])]).encode())
        found = {"the data": f"{len(self.indices)} prompts ({digest:08x})", "--seed": opts.seed}
        return found | {"--no_shuffle": opts.no_shuffle, "--rollout_batch_size": opts.rollout_batch_size}

    def question(self, index: int) -> str:
        """What a row asks, without the chat template."""
        messages, _ = _messages(_field(self._table.rows[index], self._keys["input_key"]), "")
        return [message["content"] for message in messages if message["role"] != "assistant"][-1]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.chat.encode_prompts(texts)

    def _column(self, flag: str, given: str, sample: list[dict[str, Any]]) -> str:
        if flag == "label_key" and self.lightrft and given in ("label", "extra_info.label"):
            given = ""
        names = [given] if given else _COLUMNS[flag]
        found = [key for key in names if any(_field(row, key) is not None for row in sample)]
        if flag == "images_key":  # the first rows may all be text
            found = found or [column for column in self._columns if column.lower() in map(str.lower, names)]
        if flag == "input_key" and len(found) > 1:  # a chat in `prompt` is meant; `messages` repeats the question
            found = (
                ["prompt"] if isinstance(_field(sample[0], "prompt"), list) else [k for k in found if k != "messages"]
            )
        columns = ", ".join(self._columns)
        if (flag == "input_key" and len(found) != 1 and not self._blank) or (
            given and not found and flag != "images_key"
        ):
            problem = f"has no column {given}" if given else "does not make clear which column is the prompt"
            raise RunError(f"{self._table.source} {problem}. Its columns are: {columns}. Set --{flag}.")
        if given and not found:  # launch lines for text often carry --images_key
            notice(f"{self._table.source} has no column {given} (only {columns}), so it has no images.")
        return found[0] if found else ""

    def _keep_those_that_fit(self, rows: Iterator[tuple[int, dict[str, Any]]], opts: Options) -> None:
        too_long = too_many = 0
        while chunk := [(index, *self._read(index, row)) for index, row in islice(rows, 1000)]:
            # A token is at least a byte, so short text need not be tokenised to know that it fits.
            unsure = {
                i: text for i, text, sources, _ in chunk if sources or len(text.encode()) + 8 > opts.prompt_max_len
            }
            lengths = dict(zip(unsure, map(len, self._tokenize(list(unsure.values()))), strict=True)) if unsure else {}
            for index, _, sources, answer in chunk:
                extra = self._images.extra_tokens(sources, self._table.where(index)) if self._images and sources else 0
                if opts.limit_mm_image_per_prompt is not None and len(sources) > opts.limit_mm_image_per_prompt:
                    too_many += 1
                elif lengths.get(index, 0) + extra > opts.prompt_max_len:
                    too_long += 1
                else:
                    self.indices.append(index)
                    if sources and self.first_with_image is None:
                        self.first_with_image = index
                    if not (answer or self.missing_answer):
                        self.missing_answer = self._no_answer(index)
        dropped = f"; dropped {too_long} over --prompt_max_len {opts.prompt_max_len}" * bool(too_long)
        dropped += f"; dropped {too_many} over --limit_mm_image_per_prompt" * bool(too_many)
        if not self.indices:
            raise RunError(f"{self._table.source}: no prompts are left{dropped}")
        columns = ", ".join(filter(None, self._keys.values()))
        notice(f"{self._table.source}: {len(self.indices):,} prompts (columns {columns}){dropped}")

    def _no_answer(self, index: int) -> str:
        if self._keys["label_key"]:
            return f"{self._table.where(index)} has no answer in {self._keys['label_key']}"
        columns = ", ".join(self._columns)
        return f"{self._table.where(index)} has no answer. The columns are: {columns}. Set --label_key"

    def _read(self, index: int, row: dict[str, Any]) -> tuple[str, list[Source], str]:
        """A row's text under the chat template, its images and its gold answer."""
        prompt, gold, listed = (_field(row, key) if key else None for key in self._keys.values())
        try:
            messages, inline = _messages(prompt, self._system)
            while messages and messages[-1]["role"] == "assistant":  # the solution, never part of the question
                solution = messages.pop()["content"]
                gold = gold if self._keys["label_key"] else solution
            if not any(m["content"].strip() for m in messages if m["role"] != "system") and not (listed or self._blank):
                raise ValueError(f"the prompt ({self._keys['input_key']}) is empty")
            listed = _from_text(listed) or inline
            sources = [
                _source(image, self._table.folder) for image in (listed if isinstance(listed, list) else [listed])
            ]
            return self._render(messages, len(sources)), sources, self._gold(gold)
        except Exception as error:  # chat templates raise their own kinds
            raise RunError(f"{self._table.where(index)}: {first_line(error)}") from error

    def _render(self, messages: list[dict[str, Any]], images: int) -> str:
        return self.chat.render(messages, self._tools, images)

    def _gold(self, value: Any) -> str:
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        text = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value).strip()
        if self._table.decimal_commas and re.fullmatch(r"-?[\d.]+,\d+", text):
            raise ValueError(f"in a file with semicolons the answer {text} is ambiguous: write 1.5 or 1500")
        if re.fullmatch(r"#(N/A|[A-Z]+(/0)?[!?])", text):
            raise ValueError(f"the answer is a spreadsheet's error, {text}")
        return answers.marked(text) or text  # a worked solution ends in its answer


def _field(row: Any, key: str) -> Any:
    """`row[key]`, in any letter case; dots reach into nested fields."""
    if not isinstance(row := _from_text(row), dict):
        return None
    if key in row:
        return row[key]
    names = {str(name).strip().lower(): name for name in row}
    if key.lower() in names:
        return row[names[key.lower()]]
    head, _, rest = key.partition(".")
    return _field(row[names[head.lower()]], rest) if head.lower() in names else None


def _from_text(value: Any) -> Any:
    """A CSV cell can hold a list or an object only as JSON, or as pandas prints it."""
    if isinstance(value, str) and re.match(r"""\[\s*[{"']|\{\s*["']|\[\]$""", value):
        with suppress(ValueError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(re.sub(r"\}\n \{", "}, {", value))  # NumPy prints no commas
    return value


def _messages(prompt: Any, system: str) -> tuple[list[dict[str, Any]], list[Any]]:
    """Messages of plain text, with `<image>` where an image stands; and images given inside them."""
    if isinstance(chat := _from_text(prompt), list) and all(isinstance(m, dict) and "role" in m for m in chat):
        prompt = chat
    elif prompt is None or isinstance(prompt, str | int | float):
        prompt = [{"role": "user", "content": "" if prompt is None else str(prompt)}]
    else:
        raise ValueError("a prompt must be text, or a list of messages with a role and a content")
    messages: list[dict[str, Any]] = []
    inline: list[Any] = []
    for message in prompt:
        content = message.get("content") or ""
        if isinstance(content, list):
            pictures = [part for part in content if part.get("type") in ("image", "image_url")]
            inline += filter(
                None, (p.get("image") or p.get("path") or p.get("url") or p.get("image_url") for p in pictures)
            )
            content = "".join("<image>" if part in pictures else part["text"] for part in content)
        if not (system and message["role"] == "system"):
            messages.append({"role": message["role"], "content": str(content).replace("\u00a0", " ")})
    return [{"role": "system", "content": system}] * bool(system) + messages, inline


def _source(image: Any, folder: Path) -> Source:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image.get("image") or image.get("url")
    if not isinstance(image, bytes | str):
        raise ValueError("an image must be bytes or a path")
    return image if isinstance(image, bytes) or image.startswith("data:") else folder / image.replace("\\", "/")


def arithmetic(split: str) -> Table:
    """Sums and differences of 2 to 30. A held-out pair of numbers is in no training problem at all."""
    pairs = [(a, b) for a in range(2, 31) for b in range(2, a + 1)]
    random.Random(0).shuffle(pairs)
    if split not in ("train", "test"):
        raise datafiles.MissingSplit(f"the built-in task has no {split} split (found train, test)")
    rows = []
    for number, (a, b) in enumerate(pairs[64:] if split == "train" else pairs[:64]):
        first, second = (a, b) if number % 2 else (b, a)
        rows.append({"question": f"What is {first} + {second}?", "answer": str(a + b)})
        rows.append({"question": f"What is {a} - {b}?", "answer": str(a - b)})
    return Table(ARITHMETIC, f"{ARITHMETIC} ({split})", rows, Path())


def load(
    opts: Options, tokenizer: Any, images: Images | None, tools: Sequence[Any] = ()
) -> tuple[Prompts, list[Prompts]]:
    """The training prompts and the evaluation sets."""
    headers = {key.lower() for flag, usual in _COLUMNS.items() for key in (*usual, getattr(opts, flag)) if key}

    def read(source: str, split: str, limit: int | None) -> Prompts:
        table = arithmetic(split) if source == ARITHMETIC else datafiles.read(source, split, headers)
        return Prompts(table, tokenizer, images, opts, limit, tools)

    train = read(opts.prompt_data, opts.prompt_split, opts.max_samples)
    if not opts.eval_steps and opts.mode == "train":
        return train, []
    try:
        if not (opts.eval_data or datafiles.has_splits(opts.prompt_data)):
            raise datafiles.MissingSplit(f"{opts.prompt_data} is a single split")
        sets = [read(source, opts.eval_split, opts.max_eval_samples) for source in opts.eval_data or [opts.prompt_data]]
    except datafiles.MissingSplit as missing:
        if opts.eval_data or opts.mode == "bench":
            raise RunError(f"{missing}: set --eval_split or --eval_data") from missing
        notice(f"No evaluation: {missing}. --eval_data or --eval_split adds one.")
        return train, []
    for number, held_out in enumerate(sets):
        if any(held_out.name == earlier.name for earlier in sets[:number]):
            held_out.name += f"_{number + 1}"
    return train, sets


def blank(
    opts: Options,
    tokenizer: Any,
    images: Images | None,
    tools: Sequence[Any] = (),
    *,
    name: str,
    rows: int,
    held_out: int,
) -> tuple[Prompts, list[Prompts]]:
    """Empty rows, for an environment that makes its own prompts. Held-out rows have numbers of their own."""
    table = Table(name, name, [{}] * (held_out + rows), Path())
    train, test = (Prompts(table, tokenizer, images, opts, None, tools) for _ in range(2))
    train.indices, test.indices = train.indices[held_out:], test.indices[:held_out]
    return train, [test] if held_out else []


class Order:
    """The rows to train on, pass after pass. `position` is all of its state."""

    def __init__(self, indices: list[int], passes: int | None, seed: int, shuffle: bool, position: int = 0) -> None:
        self.position = position
        self._indices, self._passes, self._seed, self._shuffle = indices, passes, seed, shuffle

    def has_more(self) -> bool:
        return self._passes is None or self.position < self._passes * len(self._indices)

    def take(self, count: int) -> list[int]:
        """The next `count` rows: fewer at the end of a pass, and none after the last."""
        done, start = divmod(self.position, len(self._indices))
        if not self.has_more():
            return []
        order = list(self._indices)
        if self._shuffle:
            random.Random(f"{self._seed} {done}").shuffle(order)
        batch = order[start : start + count]
        self.position += len(batch)
        return batch
