"""The model card: README.md in final_ckpt/, best_ckpt/ and merged/.

It is made to be published. So an option that holds text stays out unless it is listed here, and a file or a folder
is named without its path. The rest of those folders says no more than the card, but for where PEFT finds the base.
"""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_origin

from huggingface_hub import ModelCard, ModelCardData

from lora_grpo.arithmetic import ARITHMETIC
from lora_grpo.cli import idle, stored, values
from lora_grpo.data import sources
from lora_grpo.model import adapter_files
from lora_grpo.model.loading import Base
from lora_grpo.runtime import files
from lora_grpo.text import read_text

if TYPE_CHECKING:
    from options import Options

Facts = dict[str, Any]  # as JSON holds them

_GROUPS = ("model", "LoRA", "data", "reward", "episodes", "sampling", "update")  # those that shape the result
_ALWAYS = ("lora_rank", "actor_learning_rate", "rollout_batch_size", "generate_max_len")  # else, what is no default
_TEXTS = """target_modules init_lora_weights prompt_split eval_split input_key label_key images_key response_key
    system_prompt prompt_template chat_template_kwargs reply_prefix prompt_data_probs stop encoding""".split()  # noqa: SIM905
_SUMMARY = {"prompt_data": "Data", "environment": "Environment", "agent": "Agent", "rewards": "Rewards"}
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(:[\w.-]+)?")


def facts(base: Base, opts: Options, in_run: bool = True) -> Facts:
    """What the card says of a run. Checkpoints keep it, since only the run can tell a relative path from a Hub name."""
    saved, shown = opts.saved(), dict[str, Any]()
    saved["prompt_data"] = sources.listed(saved["prompt_data"])
    saved["eval_data"] = [source for item in saved["eval_data"] for source in sources.listed(item)]
    for option in fields(opts):
        name, value = option.name, saved[option.name]
        is_own = name in _ALWAYS or value != values.saved(option.default, option.type)
        is_plain = isinstance(value, int | float) or get_origin(option.type) is Literal
        if name in stored.PLACES and value:
            places = value if isinstance(value, list) else [value]
            shown[name] = [_without_path(place, in_run or name == "pretrain") for place in places]
        elif is_own and option.metadata["group"] in _GROUPS and (is_plain or name in _TEXTS):
            shown[name] = value
    if opts.code_makes_prompts and opts.prompt_data == ARITHMETIC:  # then it may make its own prompts
        del shown["prompt_data"]
        if opts.agent:
            shown.pop("system_prompt", None)
    if not opts.overlong_buffer:
        shown.pop("overlong_buffer_len", None)
    if opts.method == "supervised learning":  # its rewards only evaluate
        unused = ["rewards", *idle.OF_RL.split()]
        shown = {"mode": saved["mode"]} | {name: value for name, value in shown.items() if name not in unused}
    file = os.path.expanduser(opts.system_prompt_file)
    system = read_text(Path(file)).strip() if os.path.isfile(file) else ""
    datasets = [name.partition(":")[0] for name in saved["prompt_data"] if _is_on_hub(name) and "/" in name]
    return {
        "base": _without_path(base.name),
        "base_on_hub": _is_on_hub(base.name),
        "datasets": datasets if in_run else [],
        "class": base.auto_class().__name__,
        "quantisation": _quantisation(base),
        "dtype": _name(base.dtype),
        "method": opts.method,
        "system": system or shown.get("system_prompt", ""),
        "options": shown,
    }


def earlier_training(opts: Options, resumed: dict[str, Any] | None) -> Facts:
    """The runs of ours that made the adapter which this one started from, such as a warm-up, oldest first."""
    if resumed:
        return {"earlier": resumed.get("card", {}).get("earlier", [])}
    start = stored.state_of(adapter_files.located(opts.pretrained_lora_path)) if opts.pretrained_lora_path else {}
    if "card" not in start:
        return {"earlier": []}
    theirs = start["card"]
    last = {"steps": start["step"], "method": theirs["method"], "data": theirs["options"].get("prompt_data", [])}
    return {"earlier": [*theirs.get("earlier", []), last]}


def without_private(state: dict[str, Any], opts: Options) -> dict[str, Any]:
    """A checkpoint's state without paths, addresses and a rubric. The run's options.json keeps those."""
    public, private, shown = {}, [], state["card"]["options"]
    for option in fields(opts):
        name, value = option.name, state["options"][option.name]
        is_plain = isinstance(value, int | float) or get_origin(option.type) is Literal or name == "use_wandb"
        is_shown = name in _TEXTS or ",".join(_listed(value)) == ",".join(_listed(shown.get(name)))
        if is_plain or is_shown or value == values.saved(option.default, option.type):
            public[name] = value
        elif option.metadata["group"] in _GROUPS:
            private.append(name)
    rest = {key: value for key, value in state.items() if key not in ("files", "origin")}
    return rest | {"options": public, "private": private, "base": state["base"] | {"name": state["card"]["base"]}}


def _listed(value: Any) -> list[str]:
    return value if isinstance(value, list) else [str(value)]


def write(folder: Path, state: dict[str, Any], merged: bool = False, licence: str | None = None) -> None:
    """From a checkpoint's state: its `card`, which holds the facts, its `step`, and its `held_out` scores if any."""
    facts, step = state["card"], state["step"]
    data = ModelCardData(
        base_model=facts["base"] if facts["base_on_hub"] else None,
        base_model_relation=("finetune" if merged else "adapter") if facts["base_on_hub"] else None,
        datasets=facts["datasets"] or None,
        library_name="transformers" if merged else "peft",
        pipeline_tag="text-generation" if facts["class"].endswith("CausalLM") else "image-text-to-text",
        license=licence,
        tags=["lora", "lora-grpo"],
    )
    options, base = facts["options"], _as_text(facts["base"])
    summary = f"Step {step} of a run of lora-grpo, trained by {facts['method']}.\n"
    for run in facts.get("earlier", ()):
        data_sets = f" on {', '.join(run['data'])}" if run["data"] else ""
        summary += "\n- Before step 0: " + _as_text(f"{run['steps']} steps of {run['method']}{data_sets}")
    if "pretrained_lora_path" in options and not facts.get("earlier"):
        summary += f"\n- Before step 0: the adapter {_as_text(options['pretrained_lora_path'][0])}"
    for name, label in _SUMMARY.items():
        if name in options:
            summary += f"\n- {label}: {_as_text(', '.join(options[name]))}"
    if "agent" in options and "rewards" not in options and facts["method"] == "GRPO":
        summary += "\n- Rewards: the agent's own, or else the accuracy of its answer"
    parts = [
        f"# {base}, with a LoRA adapter merged in" if merged else f"# A LoRA adapter for {base}",
        summary,
        f"## Held-out scores\n\n{_scores(state.get('held_out') or {}, step)}",
        f"## Use\n\n{_fenced(_loading(facts, merged), 'python')}",
        f"## Options\n\n{_fenced(_flags(options), 'text')}",
    ]
    card = ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n")
    files.write_all(folder, {"README.md": card.content.encode(errors="replace")})


def _quantisation(base: Base) -> str:
    """The call whose settings make the same base again, unless its checkpoint holds them."""
    settings = base.quantisation().get("quantization_config")
    if not settings:
        return ""
    if not base.four_bits:
        return f"{type(settings).__name__}(dequantize=True)"
    names = ("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules")
    arguments = {name: getattr(settings, name) for name in names} | {"bnb_4bit_compute_dtype": _name(base.dtype)}
    return "BitsAndBytesConfig(\n" + "".join(f"    {name}={value!r},\n" for name, value in arguments.items()) + ")"


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _is_on_hub(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name.partition(":")[0])


def _without_path(place: str, may_be_on_hub: bool = True) -> str:
    if (may_be_on_hub and _is_on_hub(place)) or place.startswith(values.FROM_PYTHON):
        return place
    return os.path.basename(os.path.abspath(place))


def _scores(scores: dict[str, Any], step: int) -> str:
    if not scores:
        return "None were saved with this checkpoint."
    lines = [f"| set and measure | step 0 | step {step} |", "|---|---|---|"]
    for tag, (before, after) in scores.items():
        if "/mean@" in tag or tag.endswith(("/response_len", "/truncated", "/reward_failures")):
            cells = [_as_text(tag.removeprefix("eval/")), "" if before is None else f"{before:.3f}", f"{after:.3f}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _loading(facts: Facts, merged: bool) -> str:
    imports, lines = [facts["class"], "AutoTokenizer"], ['path = "."  # this folder, or its name on the Hub']
    if merged:
        lines.append(f"model = {facts['class']}.from_pretrained(path)")
    else:
        lines.append(f"base = {facts['base']!r}" + ("" if facts["base_on_hub"] else "  # a folder: give its path"))
        arguments = f"base, dtype={facts['dtype']!r}"
        if facts["quantisation"]:
            imports.append(facts["quantisation"].partition("(")[0])
            lines.append(f"as_trained = {facts['quantisation']}")
            arguments += ", quantization_config=as_trained"
        lines.append(f"model = {facts['class']}.from_pretrained({arguments})")
        lines.append("model = PeftModel.from_pretrained(model, path)")
    system = [{"role": "system", "content": facts["system"]}] if facts["system"] else []
    options = facts["options"]
    if options.get("prompt_data") == [ARITHMETIC]:
        question = 'question = "What is 12 + 26?"'
    else:  # a row of the data may be private
        question = f"question = {options.get('prompt_template') or '...'!r}  # fill in, as the training data asks"
    turns = [*map(repr, system), "{'role': 'user', 'content': question}"]
    prefix = f" + {options['reply_prefix']!r}" if options.get("reply_prefix") else ""
    stop = f", stop_strings={options['stop']!r}, tokenizer=tokenizer" if options.get("stop") else ""
    lines += [
        "tokenizer = AutoTokenizer.from_pretrained(path)\n",
        question,
        f"messages = [{', '.join(turns)}]",
        f"prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False){prefix}",
        'inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").to(model.device)',
        f"ids = model.generate(**inputs, max_new_tokens={options['generate_max_len']}{stop})",
        "print(tokenizer.decode(ids[0]))",
    ]
    head = ([] if merged else ["from peft import PeftModel"]) + [f"from transformers import {', '.join(imports)}\n"]
    return "\n".join(head + lines)


def _flags(options: dict[str, Any]) -> str:
    lines = []
    for name, value in options.items():
        words = [] if value is True else value if isinstance(value, list) else [value]
        words = [",".join(words)] if name == "prompt_data" else words
        lines.append(shlex.join([f"--{name}", *map(str, words)]))
    return "\n".join(lines)


def _as_text(text: str) -> str:
    """On one line, and with nothing that Markdown or HTML would act on."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))


def _fenced(text: str, language: str) -> str:
    """In a fence that is longer than any in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
