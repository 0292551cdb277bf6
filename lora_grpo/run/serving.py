"""The tokenizer as a run's result is served with it: under the template that the run trained on."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo.data.chat import Chat
from lora_grpo.layers.models import Base

if TYPE_CHECKING:
    from options import Options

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
