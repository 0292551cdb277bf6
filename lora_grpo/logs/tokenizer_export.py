"""The tokenizer as a run's result is served with it: under the template and the system prompt that it trained on."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_grpo.cli import stored
from lora_grpo.data.chat import Chat
from lora_grpo.model.loading import Base
from lora_grpo.text import read_text

if TYPE_CHECKING:
    from options import Options

# What `Chat` writes without a template.
_NO_TEMPLATE = (
    "{{ start }}{% for message in messages %}{% if not loop.first %}{{ '\\n\\n' }}{% endif %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else image }}{% endfor %}{% endif %}{% endfor %}"
)


def template_copy(opts: Options) -> dict[str, bytes]:
    """The run's --chat_template as it was given, for a run that starts from a checkpoint."""
    if opts.chat_template.lower() in ("", "none"):
        return {}
    return {stored.TEMPLATE: read_text(Path(opts.chat_template), "--chat_template").encode()}


def tokenizer_files(base: Base, opts: Options, system: str) -> dict[str, bytes]:
    """What `save_pretrained` writes of the tokenizer or processor, with the template that the run trains under."""
    owner = copy.copy(base.images.processor if base.images else base.tokenizer)
    owner.chat_template = _template(Chat(base.tokenizer, base.images, opts), system)
    if base.images:
        owner.tokenizer = copy.copy(base.tokenizer)
        owner.tokenizer.chat_template = owner.chat_template
    with tempfile.TemporaryDirectory() as folder:
        owner.save_pretrained(folder)
        written = [file for file in Path(folder).rglob("*") if file.is_file()]
        return {str(file.relative_to(folder)): file.read_bytes() for file in written}


def _template(chat: Chat, system: str) -> Any:
    opening = _system_by_default(chat, system) if system else ""
    if chat.verbatim or (system and not chat.template):
        bos = chat.tokenizer.bos_token if chat.tokenizer.encode("")[:1] == [chat.tokenizer.bos_token_id] else ""
        image = chat.images.processor.image_token if chat.images else ""
        ending = "" if chat.verbatim else "{{ '\\n' }}"
        return opening + _with_defaults(_NO_TEMPLATE + ending, {"start": bos, "image": image})
    if isinstance(chat.template, dict):
        return {name: opening + _with_defaults(text, chat.kwargs) for name, text in chat.template.items()}
    return chat.template and opening + _with_defaults(chat.template, chat.kwargs)


def _system_by_default(chat: Chat, system: str) -> str:
    """Jinja that gives a chat the run's system prompt, as `Chat` wrote it, unless the chat begins with its own."""

    def content(text: str, as_parts: bool) -> str:
        return repr([{"type": "text", "text": text}] if as_parts else text)

    system = system if chat.verbatim else system.replace("\u00a0", " ")
    if chat.has_system_role or not chat.template:
        messages = f"[{{'role': 'system', 'content': {content(system, chat.reads_parts)}}}] + messages | list"
    else:  # it goes to the head of the first question
        text, parts = (content(f"{system}\n\n", as_parts) for as_parts in (False, True))
        joined = f"({text} if messages[0].content is string else {parts}) + messages[0].content"
        messages = f"[dict(messages[0], content={joined})] + messages[1:] | list"
    lacks_one = "messages and messages[0].role not in ('system', 'developer')"
    return f"{{% if {lacks_one} %}}{{% set messages = {messages} %}}{{% endif %}}"


def _with_defaults(template: str, variables: dict[str, Any]) -> str:
    """So a model that was trained with `enable_thinking` off is served that way, unless a request says otherwise."""
    defaults = (
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
        for name, value in variables.items()
        if name.isidentifier()
    )
    return "".join(defaults) + template
