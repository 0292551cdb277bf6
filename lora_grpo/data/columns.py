"""Which column holds what: as the flags say, or else by the names that public data sets use.

Names match in any letter case, and a name counts only if one of the table's first rows has a value under it. Where two
columns could be the prompt, the run stops and asks.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lora_grpo.data import cells, messages
from lora_grpo.data.datafiles import Table
from lora_grpo.errors import RunError, notice

if TYPE_CHECKING:
    from options import Options

_PROMPTS = ("prompt", "question", "problem", "messages")
_OTHER_PROMPTS = ("conversations", "conversation", "instruction", "query", "input")  # the first, if none above
_GOLDS = (
    *("reward_model.ground_truth", "answer", "final_answer", "expected_answer", "ground_truth", "solution", "label"),
    *("answers", "golden_answers", "answerkey", "target", "output"),
)
_IMAGES = ("images", "image", "image_paths", "image_path", "image_file", "image_url", "img", "img_path")
_SYSTEMS = ("system", "system_prompt")
_LIGHTRFT_RULES = ("geo3k_rule", "gsm8k_rule")  # its `label` names a reward, not an answer
_NAME = r"\{([^\W\d][\w.-]*(?: [\w.-]+)*)\}"  # in a template

FindReply = Callable[["Columns", Table], "Columns"]  # for a run that learns the data's own replies


class PromptTemplate:
    r"""--prompt_template: the user's message, with columns as {name}.

    Prompts are full of other braces, as in \boxed{}, \frac{1}{2} or JSON, and those stay as they are.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        # Nested JSON ends in }} too, so only a template that opens a doubled brace is read as str.format reads it.
        self._pattern = re.compile(r"\{\{|\}\}|" + _NAME if "{{" in text else _NAME)
        self.names = list(dict.fromkeys(name for name in self._pattern.findall(text) if name))

    def fill(self, values: dict[str, str]) -> str:
        """Braces in the values stay text."""
        return self._pattern.sub(lambda found: values[found[1]] if found[1] else found[0][0], self._text)


@dataclass
class Columns:
    """Each is a name or a dotted path, and is empty where the data has no such column."""

    every: list[str]
    prompt: str
    gold: str
    images: str
    system: str
    tools: str
    history: str  # Alpaca's earlier turns
    lightrft: bool  # the table is in LightRFT's layout, which brings default rewards of its own
    alpaca_input: str = ""  # what Alpaca's `instruction` is about
    # Where the run learns the data's own replies:
    response: str = ""
    marks: list[str] = field(default_factory=list)  # those that say whether a row is learned


def known_names(opts: Options) -> list[str]:
    """The names that the flags give columns, and those that are found without flags."""
    given = [opts.input_key, opts.label_key, opts.images_key, *PromptTemplate(opts.prompt_template).names]
    return [*_PROMPTS, *_OTHER_PROMPTS, *_GOLDS, *_IMAGES, *filter(None, given)]


def find(table: Table, opts: Options, needs_prompt: bool, find_reply: FindReply | None = None) -> Columns:
    """A table's columns. It must have those that --input_key and --label_key name."""
    every, sample = table.columns, table.sample
    if not sample:
        raise RunError(f"{table.source} has no rows" + (" that can be read" if table.faults else ""))
    lightrft = cells.get(sample[0], "extra_info.label") in _LIGHTRFT_RULES
    label_key = "" if lightrft and opts.label_key in ("label", "extra_info.label") else opts.label_key
    for flag, key in (("input_key", opts.input_key), ("label_key", label_key)):
        if key and not _filled([key], sample):
            raise RunError(f"{table.source} has no column {key}. Its columns are: {', '.join(every)}. Set --{flag}.")

    image_names = [opts.images_key] if opts.images_key else _IMAGES
    images = first_filled(image_names, sample) or named(image_names, every)  # the first rows may all be text
    if opts.images_key and not images:  # launch lines for text often carry --images_key
        notice(f"{table.source} has no column {opts.images_key} (only {', '.join(every)}), so it has no images.")

    found = Columns(
        every=every,
        prompt=opts.input_key or _prompt_column(sample),
        gold=label_key or first_filled(_GOLDS, sample),
        images=images,
        system=named(_SYSTEMS, every),
        tools=_tools_column(table),
        history=named(["history"], every),
        lightrft=lightrft,
    )
    if find_reply:
        found = find_reply(found, table)
    if needs_prompt and not (found.prompt or opts.prompt_template):
        raise RunError(
            f"{table.source} does not make clear which column is the prompt. Its columns are: {', '.join(every)}. "
            "Set --input_key, or join several with --prompt_template."
        )
    return replace(found, alpaca_input=named(["input"], every) if found.prompt.lower() == "instruction" else "")


def named(names: Iterable[str], every: list[str]) -> str:
    """The column that has the first of these names, in any letter case."""
    spellings = {column.strip().lower(): column for column in every}
    return _first([spellings[name.lower()] for name in names if name.lower() in spellings])


def first_filled(keys: Iterable[str], sample: list[dict[str, Any]]) -> str:
    """The first of these names or paths under which some row has a value."""
    return _first(_filled(keys, sample))


def _prompt_column(sample: list[dict[str, Any]]) -> str:
    """Empty if there is none, or no telling which."""
    found = _filled(_PROMPTS, sample)
    is_chat = isinstance(cells.get(sample[0], "prompt"), list)
    if len(found) > 1 and is_chat:  # a chat is meant, whatever stands beside it
        return "prompt"
    if len(found) > 1 and "messages" in found:  # it repeats the question
        found.remove("messages")
    if len(found) > 1:
        return ""
    return _first(found or _filled(_OTHER_PROMPTS, sample))


def _tools_column(table: Table) -> str:
    """OpenAI's older name counts only for schemas, since data about code has `functions` of its own."""
    schemas = (tool for row in table.sample for tool in messages.tool_schemas(cells.get(row, "functions")))
    if not _filled(["tools"], table.sample) and any("parameters" in tool["function"] for tool in schemas):
        return named(["functions"], table.columns)
    return named(["tools"], table.columns)


def _filled(keys: Iterable[str], sample: list[dict[str, Any]]) -> list[str]:
    return [key for key in keys if any(cells.get(row, key) is not None for row in sample)]


def _first(keys: list[str]) -> str:
    return keys[0] if keys else ""
