r"""Which column holds what: as the flags say, or else by the names that public data sets use.

--prompt_template: the user's message, with columns as {name}.

Prompts are full of other braces, as in \boxed{}, \frac{1}{2} or JSON, and those stay as they are.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lora_grpo.data import cells, messages
from lora_grpo.data.datafiles import Table
from lora_grpo.errors import RunError, notice

if TYPE_CHECKING:
    from options import Options

_NAME = r"\{([^\W\d][\w.-]*(?: [\w.-]+)*)\}"


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._text = text
        # Nested JSON ends in }} too, so only a template that opens a doubled brace is read as str.format reads it.
        self._pattern = re.compile(r"\{\{|\}\}|" + _NAME if "{{" in text else _NAME)
        self.names = list(dict.fromkeys(name for name in self._pattern.findall(text) if name))

    def fill(self, values: dict[str, str]) -> str:
        """Braces in the values stay text."""
        return self._pattern.sub(lambda found: values[found[1]] if found[1] else found[0][0], self._text)


_PROMPTS = ("prompt", "question", "problem", "messages")
_OTHER_PROMPTS = ("conversations", "conversation", "instruction", "query", "input")  # the first, if none above
_GOLDS = (
    *("reward_model.ground_truth", "answer", "final_answer", "expected_answer", "ground_truth", "solution", "label"),
    *("answers", "golden_answers", "answerkey", "target", "output"),
)
_RESPONSES = ("response", "completion", "reply", "output", "solution", "answer", "target")
_CHATS = ("messages", "conversations", "conversation")
_IMAGES = ("images", "image", "image_paths", "image_path", "image_file", "image_url", "img", "img_path")
_SYSTEMS = ("system", "system_prompt")
_LIGHTRFT_RULES = ("geo3k_rule", "gsm8k_rule")  # its `label` names a reward, not an answer


@dataclass
class Columns:
    """Each is a name or a dotted path, and is empty where the data has no such column."""

    every: list[str]
    prompt: str
    gold: str
    response: str  # the worked reply of --mode sft, unless the prompt's chat holds it
    images: str
    system: str
    tools: str
    alpaca_input: str  # what Alpaca's `instruction` is about
    lightrft: bool


def header_names(opts: Options, more: list[str]) -> set[str]:
    """The names by which a CSV's header is told from a title above it."""
    names = [*_PROMPTS, *_OTHER_PROMPTS, *_GOLDS, *_IMAGES, opts.input_key, opts.label_key, opts.images_key, *more]
    names += [*_RESPONSES, opts.response_key] if opts.mode == "sft" else []
    return {name.lower() for name in names if name}


def find(table: Table, sample: list[dict[str, Any]], opts: Options) -> Columns:
    every = table.columns
    lightrft = cells.get(sample[0], "extra_info.label") in _LIGHTRFT_RULES
    label_key = "" if lightrft and opts.label_key in ("label", "extra_info.label") else opts.label_key
    for flag, key in (("input_key", opts.input_key), ("label_key", label_key)):
        if key and not _filled([key], sample):
            raise RunError(f"{table.source} has no column {key}. Its columns are: {', '.join(every)}. Set --{flag}.")

    prompt, response = opts.input_key or _prompt_column(sample), ""
    if opts.mode == "sft":
        prompt, response = _worked_columns(prompt, sample, opts)
    if not (prompt or opts.prompt_template or opts.code_makes_prompts):
        raise RunError(
            f"{table.source} does not make clear which column is the prompt. Its columns are: {', '.join(every)}. "
            "Set --input_key, or join several with --prompt_template."
        )

    image_names = [opts.images_key] if opts.images_key else _IMAGES
    images = _first(_filled(image_names, sample)) or named(image_names, every)  # the first rows may all be text
    if opts.images_key and not images:  # launch lines for text often carry --images_key
        notice(f"{table.source} has no column {opts.images_key} (only {', '.join(every)}), so it has no images.")

    return Columns(
        every=every,
        prompt=prompt,
        gold=label_key or _first(_filled(_GOLDS, sample)),
        response=response,
        images=images,
        system=named(_SYSTEMS, every),
        tools=named(["tools"], every),
        alpaca_input=named(["input"], every) if prompt.lower() == "instruction" else "",
        lightrft=lightrft,
    )


def named(names: Any, every: list[str]) -> str:
    """The column that has the first of these names, in any letter case."""
    spellings = {column.strip().lower(): column for column in every}
    return _first([spellings[name.lower()] for name in names if name.lower() in spellings])


def _prompt_column(sample: list[dict[str, Any]]) -> str:
    """Empty if there is none, or no telling which."""
    found = _filled(_PROMPTS, sample)
    if len(found) > 1 and isinstance(
        cells.get(sample[0], "prompt"), list
    ):  # a chat is meant, whatever stands beside it
        return "prompt"
    if len(found) > 1 and "messages" in found:  # it repeats the question
        found.remove("messages")
    if len(found) > 1:
        return ""
    return _first(found or _filled(_OTHER_PROMPTS, sample))


def _worked_columns(prompt: str, sample: list[dict[str, Any]], opts: Options) -> tuple[str, str]:
    """Of the prompt and of the reply. A chat that ends in a reply is both, whatever stands beside it."""
    if opts.response_key:
        return prompt, opts.response_key
    for key in [prompt] if opts.input_key or opts.prompt_template else [prompt, *_CHATS]:
        if any(messages.ends_in_reply(cells.get(row, key)) for row in sample):
            return key, ""
    return prompt, _first(_filled(_RESPONSES, sample))


def _filled(keys: Any, sample: list[dict[str, Any]]) -> list[str]:
    return [key for key in keys if any(cells.get(row, key) is not None for row in sample)]


def _first(keys: list[str]) -> str:
    return keys[0] if keys else ""
