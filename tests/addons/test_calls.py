"""Reading tool calls: what a published template writes comes back as it was, in the types of the schema."""

import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_turns import CHATML, TOKENS, hermes, tokenizer_of
from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema

from lora_grpo.data import tool_calls
from lora_grpo.data.chat import CUT, Chat
from lora_grpo.data.tool_calls import Call
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import RunError
from options import Options


def tool(
    a: int = 0,
    text: str = "",
    ratio: float = 0,
    on: bool = False,
    items: list[int] | int = 0,
    counts: dict[str, int] | None = None,
    pairs: list[tuple[str, float]] | None = None,
    limit: Literal["all"] | int = 0,
    code: int | str = 0,
    path: Path | None = None,
    anything: Any = None,
):
    """Take anything.

    Args:
        a: A number.
        text: A text.
        ratio: A float.
        on: A switch.
        items: A union.
        counts: An object.
        pairs: Nested values.
        limit: A word or a number.
        code: A number or a text.
        path: A class.
        anything: Any value.
    """


SCHEMAS = [get_json_schema(tool)]
QUESTION = [{"role": "user", "content": "?"}]
FAMILIES = ["qwen3", "qwen3_5_nothink", "qwen3_coder_v2", "llama3_1", "gemma4", "glm4moe", "gptoss"]
READERS = [(family, described) for family in FAMILIES for described in (False, True)] + [("mistral_medium_3_5", False)]


@functools.cache
def chat_of(family):
    return Chat(tokenizer_of(family)[0], None, Options())


@functools.cache
def template_of(family, described=False):
    tokenizer, stop_ids = tokenizer_of(family)
    if described:
        add_response_schema(tokenizer)
    chat = Chat(tokenizer, None, Options())
    return chat, TurnTemplate(chat, stop_ids, SCHEMAS, False)


def read(family, text, described=False):
    chat, template = template_of(family, described)
    stops = TOKENS.get(family, CHATML)[0].split()
    stop = next((stop for stop in stops if text.rstrip().endswith(stop)), "")
    return template.read(text.rstrip().removesuffix(stop), stop or stops[-1], chat.render(QUESTION, SCHEMAS))


def written(family, arguments):
    """A turn with this call, as the family's own template writes it."""
    chat = chat_of(family)
    call = {"type": "function", "id": "call00000", "function": {"name": "tool", "arguments": arguments}}
    messages = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    whole = chat.render(messages, SCHEMAS, add_generation_prompt=False)
    prompt = chat.render(QUESTION, SCHEMAS)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).replace(CUT, "")  # it keeps a user's text from being a token; no model writes it


TAGS = ["</tool_call>", "</parameter> x", "</arg_value> x", "<tool_call|>", "[TOOL_CALLS]", "<think>"]
TEXTS = st.lists(st.sampled_from([*"{}[],:;\"'\\ \né", "1.50", "true", "None", *TAGS]), max_size=5).map("".join)
KEYS = st.sampled_from(["a", "red pens", "notes.txt", "Oslo, Norway", "12:30", "None", "键"])
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
ARGUMENTS = st.fixed_dictionaries(
    {"text": TEXTS},
    optional={
        "a": st.integers(),
        "ratio": NUMBERS,
        "on": st.booleans(),
        "items": st.integers() | st.lists(st.integers(), max_size=3),
        "counts": st.none() | st.dictionaries(KEYS, st.integers(), max_size=3),
        "pairs": st.none() | st.lists(st.tuples(TEXTS, NUMBERS).map(list), max_size=2),
    },
)


@pytest.mark.parametrize(("family", "described"), READERS)
@settings(max_examples=30)
@given(arguments=ARGUMENTS)
def test_a_call_that_the_template_wrote_is_read_back(family, described, arguments):
    assert read(family, written(family, arguments), described).calls == [Call("tool", arguments)]


@pytest.mark.parametrize(("family", "described"), READERS)
def test_arguments_take_the_types_of_the_schema(family, described):
    sent = {"a": "25", "text": 7, "ratio": "0.5", "on": "False", "items": "[4, 5.0]", "counts": {"pens": "3"}}
    wanted = {"a": 25, "text": "7", "ratio": 0.5, "on": False, "items": [4, 5], "counts": {"pens": 3}}
    sent |= {"pairs": [[1, "2.5"]], "limit": "5", "code": "007", "path": "123", "anything": [1, "2"]}
    wanted |= {"pairs": [["1", 2.5]], "limit": 5, "code": "007", "path": "123", "anything": [1, "2"]}
    (call,) = read(family, written(family, sent), described).calls
    assert not call.error and json.dumps(call.arguments, sort_keys=True) == json.dumps(wanted, sort_keys=True)


def test_a_format_that_only_the_tokenizer_describes_gets_the_types_too():
    turn = read("lfm2_2_5", written("lfm2_2_5", {"a": "2", "text": 7, "counts": {"pens": "3"}}), described=True)
    assert turn.calls == [Call("tool", {"a": 2, "text": "7", "counts": {"pens": 3}})]


def test_a_format_that_nothing_reads_is_refused():
    with pytest.raises(RunError, match="cannot be read.*response_template.*--chat_template"):
        template_of("lfm2_2_5")


@pytest.mark.parametrize("arguments", [{"a": "two"}, {"a": 2.5}, {"a": True}, {"on": "maybe"}, {"items": [1, "x"]}])
def test_an_argument_that_cannot_take_its_type_is_an_error(arguments):
    turn = read("qwen3", hermes("tool", **arguments))
    assert turn.calls[0].error.startswith(f"argument {next(iter(arguments))} must fit")
    assert turn.message["tool_calls"][0]["function"] == {"name": "tool", "arguments": arguments}


def test_null_leaves_an_argument_its_default():
    assert read("qwen3", hermes("tool", a=None, counts=None)).calls == [Call("tool", {"counts": None})]


ONE, TWO = '{"name": "tool", "parameters": {"a": 1}}', '{"arguments": {"a": 2}, "name": "tool"}'


@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("llama3_1", f"<|python_tag|>{ONE}; {TWO}", ""),
        ("llama3_1", f"{ONE}\n{TWO}\n\nOne moment.", "One moment."),
        ("llama3_1", f'Wait.<|python_tag|>[{ONE}, {{"type": "function", "function": {TWO}}}]', "Wait."),
        ("qwen3", f"<tool_call>\n{ONE}\n{TWO}\n</tool_call>", ""),
        ("qwen3", f"<tool_call>{ONE}</tool_call>And:<tool_call>{TWO}", "And:"),
        ("mistral_medium_3_5", '[TOOL_CALLS]tool[ARGS]{"a": 1}[TOOL_CALLS]tool[ARGS]{"a": 2}\n\nWait.', "Wait."),
    ],
)
def test_several_calls_and_the_words_around_them(family, text, content):
    turn = read(family, text)
    assert (turn.calls, turn.content) == ([Call("tool", {"a": 1}), Call("tool", {"a": 2})], content)


@pytest.mark.parametrize("family", [*FAMILIES, "mistral_medium_3_5"])
def test_each_of_several_calls_gets_its_result_though_the_template_writes_one(family):
    chat, template = template_of(family)
    results = [{"role": "tool", "name": "tool", "content": text} for text in ("first", "second")]
    rendered = template.render(SimpleNamespace(messages=QUESTION, tools=SCHEMAS, images=()), [], results)
    between = chat.tokenizer.decode(template.between(rendered, "tool", None, ()))
    assert re.findall("first|second", between) == ["first", "second"]


@pytest.mark.parametrize(
    ("family", "lost"),
    [("qwen3", '"}'), ("qwen3_5_nothink", "</parameter>"), ("glm4moe", "</arg_value>"), ("gemma4", "}")],
)
def test_a_broken_call_does_not_swallow_the_next(family, lost):
    turn = written(family, {"code": "x", "text": "y"})
    broken, whole = read(family, turn.replace(lost, "", 1) + turn).calls
    assert "does not parse" in broken.error and whole == Call("tool", {"code": "x", "text": "y"})


OPENINGS = ["<tool_call>", "<|tool_call>call:tool", "[TOOL_CALLS]tool[ARGS]", "to=functions.tool<|message|>", ONE]
PIECES = [*OPENINGS, *TAGS, *'{}[]",: 1', "<|python_tag|>", "<function=tool>", "<parameter=items>", '<|"|>', "tool"]


@pytest.mark.parametrize("form", tool_calls.FORMATS)
@given(text=st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_read_and_loses_nothing_but_its_calls(form, text):
    turn = form.read(text, "", SCHEMAS)
    assert "tool_calls" in turn.message or turn.content == text
    assert json.loads(json.dumps(turn.message)) == turn.message
