"""The renderer loses nothing, on random chats under every published template in TRL's wheel.

Each text in a chat is a word of its own, so plain search shows what came out. The oracle is plain transformers.
"""

import functools
import itertools
import random
import re
from contextlib import suppress
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError
from support import slow_but
from test_turns import TEMPLATES, tokenizer_of

from lora_grpo.data.chat import Chat
from lora_grpo.data.turns import TurnTemplate
from lora_grpo.errors import RunError
from options import Options

FAMILIES = sorted(file.stem for file in TEMPLATES.glob("*.jinja") if "training" not in file.stem)
# For these, every prompt has a repair.
HOLD_ALL = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_vl", "llama3_1", "gptoss", "gemma4", "glm4moe", "smollm3"]
CASES = slow_but([*HOLD_ALL, "gemma3", "mistral_nemo", "deepseek_r1_distill"], FAMILIES)
WORD = re.compile(r"(?:text|aside|thought|call|schema)\d+w")


def random_chat(seed):
    """A chat that ends in a reply, and its tools."""
    draw, numbers = random.Random(seed), itertools.count()

    def word(kind):
        return f"{kind}{next(numbers)}w"

    def says(role):
        return {"role": role, "content": word("text")}

    def thought():
        return {"reasoning_content": word("thought")} if draw.random() < 0.4 else {}

    def schema():
        parameters = {"type": "object", "properties": {word("schema"): {"type": "string", "description": "?"}}}
        function = {"name": word("schema"), "description": word("schema"), "parameters": parameters}
        return {"type": "function", "function": function}

    def round_of_calls():
        calls, results, has_ids = [], [], draw.random() < 0.7
        for _ in range(draw.choice([1, 1, 2])):
            call = {"type": "function", "function": {"name": "f", "arguments": {"value": word("call")}}}
            call_id = f"id{next(numbers):07d}"
            calls.append(call | ({"id": call_id} if has_ids else {}))
            results.append(says("tool") | {"name": "f"} | ({"tool_call_id": call_id} if has_ids else {}))
        words = word("aside") if draw.random() < 0.4 else ""
        return [{"role": "assistant", "content": words, "tool_calls": calls} | thought(), *results]

    tools = [schema() for _ in range(draw.choice([0, 0, 1, 2]))]
    chat = [says("system") for _ in range(draw.choice([0, 1, 1, 2]))]
    for number in range(draw.choice([1, 2, 3])):
        if number and draw.random() < 0.2:
            chat.append(says("system"))
        chat += [says("user") for _ in range(draw.choice([1, 1, 1, 2]))]
        for _ in range(draw.choice([0, 1, 2]) if tools else 0):
            chat += round_of_calls()
        chat.append(says("assistant") | thought())
    return chat, tools


@functools.cache
def renderer(family):
    tokenizer, stop_ids = tokenizer_of(family)
    chat = Chat(tokenizer, None, Options())
    return chat, TurnTemplate(chat, stop_ids)


def undated(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w+ \d{4}", "", text)


@pytest.mark.parametrize("family", CASES)
def test_a_prompt_holds_all_of_its_chat_or_the_loss_is_named(family):
    chat, _ = renderer(family)
    for seed in range(30):
        (*messages, _), tools = random_chat(seed)
        may_go = ("thought", "aside") if family == "gptoss" else ("thought",)  # by the family's own rule
        wanted = {word for word in WORD.findall(str([messages, tools])) if not word.startswith(may_go)}
        plain = ""
        with suppress(TemplateError, TypeError):
            plain = chat.tokenizer.apply_chat_template(
                messages, tools or None, tokenize=False, add_generation_prompt=True
            )
        is_whole = wanted <= set(WORD.findall(plain))
        try:
            text = chat.render(messages, tools)
        except TemplateError as error:
            assert "no place for" in str(error) and not is_whole and family not in HOLD_ALL, (seed, error)
            continue
        found = [word for word in WORD.findall(text) if not word.startswith("schema")]
        assert wanted <= set(WORD.findall(text)) and len(found) == len(set(found)), seed
        if is_whole and "thought" not in str(messages):  # nothing that was right is changed
            assert undated(text) == undated(plain), seed


@pytest.mark.parametrize("family", CASES)
def test_a_turn_to_learn_holds_its_thought_words_and_calls_and_nothing_else(family):
    chat, template = renderer(family)
    for seed in range(12):
        messages, tools = random_chat(seed)
        for place in [place for place, message in enumerate(messages) if message["role"] == "assistant"]:
            context, turn = (
                SimpleNamespace(messages=messages[:place], tools=tools, images=(), where=""),
                messages[place],
            )
            try:
                text = chat.tokenizer.decode(template.as_sampled(context, turn, ())[0])
            except (TemplateError, ValueError, RunError) as error:
                assert re.search("no place for|does not go on from the prompt", str(error)), (seed, place)
                assert family not in HOLD_ALL or (family in ("llama3_1", "gptoss") and "tool_calls" in turn), error
                continue
            assert sorted(WORD.findall(text)) == sorted(WORD.findall(str(turn))), (seed, place)
            if "reasoning_content" in turn:
                assert WORD.findall(text)[0] == turn["reasoning_content"] and text.count("</think>") <= 1, (seed, place)


@pytest.mark.parametrize(
    ("family", "roles", "named"),
    [
        ("phi4", ["user", "assistant", "tool"], r"tool results \(message 3\)"),
        ("gemma3", ["user", "assistant", "assistant"], r"turns in the order user, assistant, assistant \(.*alternate"),
    ],
)
def test_what_has_no_place_is_named_though_its_text_stands_elsewhere(family, roles, named):
    with pytest.raises(TemplateError, match=f"{named}.*--chat_template"):
        renderer(family)[0].render([{"role": role, "content": "4"} for role in roles])
