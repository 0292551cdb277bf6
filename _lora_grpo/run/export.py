"""A run's result as it is served: the tokenizer with the run's template, and a checkpoint merged into its base."""

from __future__ import annotations

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft
import torch

import lora
import models
from _lora_grpo.data.chat import Chat
from _lora_grpo.run import files

if TYPE_CHECKING:
    from ckpt import Checkpoint
    from models import Base
    from options import Options

_OWN_FILES = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|\w*config\.json|tokenizer\.json|chat_template\.jinja"
# What `Chat` writes without a template.
_NO_TEMPLATE = (
    "{{ start }}{% for message in messages %}{% if not loop.first %}{{ '\\n\\n' }}{% endif %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else image }}{% endfor %}{% endif %}{% endfor %}"
)


def tokenizer_files(base: Base, opts: Options) -> dict[str, bytes]:
    """What `save_pretrained` writes of the tokenizer or processor, with the template that the run trains under."""
    owner = copy.copy(base.images.processor if base.images else base.tokenizer)
    owner.chat_template = _template(Chat(base.tokenizer, base.images, opts))
    if base.images:
        owner.tokenizer = copy.copy(base.tokenizer)
        owner.tokenizer.chat_template = owner.chat_template
    with tempfile.TemporaryDirectory() as folder:
        owner.save_pretrained(folder)
        written = [file for file in Path(folder).rglob("*") if file.is_file()]
        return {str(file.relative_to(folder)): file.read_bytes() for file in written}


def _template(chat: Chat) -> Any:
    if chat.verbatim:
        bos = chat.tokenizer.bos_token if chat.tokenizer.encode("")[:1] == [chat.tokenizer.bos_token_id] else ""
        image = chat.images.processor.image_token if chat.images else ""
        return _with_defaults(_NO_TEMPLATE, {"start": bos, "image": image})
    if isinstance(chat.template, dict):
        return {name: _with_defaults(text, chat.kwargs) for name, text in chat.template.items()}
    return chat.template and _with_defaults(chat.template, chat.kwargs)


def _with_defaults(template: str, variables: dict[str, Any]) -> str:
    """So a model that was trained with `enable_thinking` off is served that way, unless a request says otherwise."""
    defaults = (
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
        for name, value in variables.items()
        if name.isidentifier()
    )
    return "".join(defaults) + template


def merge(base: Base, checkpoint: Checkpoint, opts: Options, folder: Path) -> None:
    """Write a plain transformers model, with the tokenizer or processor."""
    tokenizer = checkpoint.tokenizer_files() or tokenizer_files(base, opts)
    model = replace(base, dtype=torch.float32).weights()
    checkpoint.check_base(base.name, models.fingerprint(model))
    # By their full names: the first release saved short ones, which PEFT also applies to a model's experts.
    config = peft.LoraConfig.from_pretrained(checkpoint.path)
    if lora.experts(model) and not config.target_parameters:
        config.target_modules = set(checkpoint.layers())
    adapted = peft.PeftModel.from_pretrained(model, checkpoint.path, config=config, torch_device="cpu")
    merged = adapted.merge_and_unload()
    if base.dtype == torch.bfloat16:
        for name in map(lora.weight_name, checkpoint.layers()):
            weight = merged.get_parameter(name)
            weight.data = lora.rounded(weight.data, name)
    with files.whole_folder(folder, _OWN_FILES) as partial:
        merged.to(base.dtype).save_pretrained(partial)
        files.write_all(partial, tokenizer)
