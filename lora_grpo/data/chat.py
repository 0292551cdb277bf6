"""Messages to the text and the tokens that a model reads.

What a message says stays text. Where it spells one of the model's special tokens, `render` puts a
noncharacter inside the spelling, and `encode` cuts the text there, so that no special token forms.

Nothing here knows a family of models. What a template can do, such as whether it has a system role or a place for
tools, is found out by rendering a small chat and looking for a marker in the result.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError, TemplateSyntaxError

from lora_grpo.errors import RunError, first_line
from lora_grpo.model.hooks import Images
from lora_grpo.text import read_text

if TYPE_CHECKING:
    from options import Options

Message = dict[str, Any]

IMAGE = "<image>"  # where an image stands in a message
CUT = "\ufdd0"  # Unicode sets it aside for a program's own use

_THINKING = ("<think>", "</think>")  # special in some models, but prompts name them, and they end no turn
_OUR_ARGUMENTS = ("messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt")
_PROBE = "Zq7probe"  # looked for in what a template writes
_ASSISTANT_HEADER = re.compile(
    r"<\|(im_start|start_header_id|start)\|>assistant|<start_of_turn>model|<[|｜][Aa]ssistant[|｜]>|\[/INST\]"
)


class Chat:
    """A model's chat template, as --chat_template, --chat_template_kwargs and --reply_prefix change it."""

    def __init__(
        self, tokenizer: Any, images: Images | None, opts: Options, guards_only_turn_ends: bool = False
    ) -> None:
        """With `guards_only_turn_ends`, other special tokens are read as plain transformers reads them."""
        self._guards_only_turn_ends = guards_only_turn_ends
        self.tokenizer, self.images, self.reply_prefix = tokenizer, images, opts.reply_prefix
        self.verbatim = opts.chat_template.lower() == "none"
        self.kwargs = _template_kwargs(opts.chat_template_kwargs)
        self._own_template = (images.processor if images else tokenizer).chat_template
        self.template = self._own_template  # one text, several by name, or None
        if self.verbatim:
            self.template = None
        elif opts.chat_template:
            self.template = read_text(Path(opts.chat_template), "--chat_template")
            self._check_template(opts.chat_template)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        images: int = 0,
        add_generation_prompt: bool = True,
    ) -> str:
        """The chat as text for `encode`. Contents are strings, whose first `images` marks stand for images."""
        if images and not self.images:
            raise ValueError(
                "this row has an image, but --pretrain is not a vision model (--images_key none leaves images out)"
            )
        if self.template:
            text = self._templated(messages, tools, images, add_generation_prompt)
        else:
            text = self._joined(messages, images)
        if add_generation_prompt:
            text += self.reply_prefix
        if self.images and (found := text.count(self.images.processor.image_token)) != images:
            raise ValueError(f"under this --chat_template, the prompt has {found} places for {images} images")
        return text

    def encode(self, text: str) -> list[int]:
        """The tokens of any piece of rendered text, with nothing added."""
        pieces = self.tokenizer(text.split(CUT), add_special_tokens=False)["input_ids"]
        return [token for piece in pieces for token in piece]

    def encode_prompt(self, text: str, has_images: bool = False) -> list[int]:
        """The tokens of a whole prompt, with one placeholder an image."""
        if has_images:  # the cuts stay in, since the processor and SGLang tokenise such a prompt again
            return self.tokenizer.encode(text, add_special_tokens=False)
        starts_itself = self.template or (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        return self.encode(text) if starts_itself else self.tokenizer.encode(text)

    def is_rendered(self, text: str) -> bool:
        """Whether `text` has been through a chat template already: this one, or a well-known one."""
        if not (self.template and text.lstrip().startswith(("<", "["))):
            return False
        ours = self._after_question.strip()
        return bool(_ASSISTANT_HEADER.search(text) or (self._special.search(ours) and ours in text))

    def check_shows(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> None:
        """Raise if the template would leave out these tools, or the calls and results in these messages."""
        needed = {
            "tools": bool(tools),
            "tool calls": any(message.get("tool_calls") for message in messages),
            "tool results": any(message["role"] == "tool" for message in messages),
        }
        for kind, is_needed in needed.items():
            if is_needed and kind not in self._shown:
                raise ValueError(f"the chat template has no place for {kind}: give a --chat_template that has")

    def _templated(self, messages: Sequence[Message], tools: Sequence[Any], images: int, to_reply: bool) -> str:
        """The messages in the shape that this template takes, and through it."""
        if not self.has_system_role:
            messages = _without_system_role(messages)
        chat = []
        for message in _with_image_parts(messages, images):
            parts = [
                part | {"text": self._as_text(part["text"])} if "text" in part else part for part in message["content"]
            ]
            rest = {key: self._as_text(value) for key, value in message.items() if key != "content"}
            chat.append(rest | {"content": parts if self.reads_parts else self._flattened(parts)})
        return self._apply(chat, self._as_text(tools), to_reply)

    def _joined(self, messages: Sequence[Message], images: int) -> str:
        """Without a template, the text stands as it is, special tokens and all."""
        if self.images and any(self.images.processor.image_token in message["content"] for message in messages):
            texts = [message["content"] for message in messages]
        else:
            texts = [self._flattened(message["content"]) for message in _with_image_parts(messages, images)]
        return "\n\n".join(texts) + ("" if self.verbatim else "\n")

    def _apply(
        self, chat: list[Message], tools: Sequence[Any] = (), to_reply: bool = True, template: Any = None
    ) -> str:
        template = template or self.template
        if isinstance(template, dict):
            template = template["tool_use" if tools and "tool_use" in template else "default"]
        return self.tokenizer.apply_chat_template(
            chat,
            tools=list(tools) or None,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=to_reply,
            **self.kwargs,
        )

    def _as_text(self, value: Any) -> Any:
        """`value` with a cut in every special token that it spells."""
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + CUT + token[0][1:], value)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_text(item) for item in value]
        return value

    def _flattened(self, parts: list[dict[str, str]]) -> str:
        return "".join(self._image_placeholder if part["type"] == "image" else part["text"] for part in parts)

    # What follows is found out once, by trying the template.

    def _check_template(self, file: str) -> None:
        try:
            text = self._apply([self._message("user", _PROBE)])
        except TemplateSyntaxError as error:
            raise RunError(f"--chat_template {file}, line {error.lineno}: {first_line(error)}") from error
        except (TemplateError, TypeError) as error:
            raise RunError(f"--chat_template {file} fails on a plain question: {first_line(error)}") from error
        if _PROBE not in text:
            raise RunError(f"--chat_template {file} does not write the user's message: it must be a Jinja template")

    def _message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": text}] if self.reads_parts else text}

    def _tried(self, chat: list[Message], tools: Sequence[Any] = ()) -> str:
        """What the template writes; nothing if it refuses."""
        try:
            return self._apply(chat, tools) if self.template else ""
        except (TemplateError, TypeError):
            return ""

    @cached_property
    def reads_parts(self) -> bool:
        """A vision model's own template takes lists of parts; one from a file may want strings."""
        if not self.images:
            return False
        text = self._tried([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        return _PROBE in text and f"'{_PROBE}'" not in text

    @cached_property
    def has_system_role(self) -> bool:
        return _PROBE in self._tried([self._message("system", _PROBE), self._message("user", "?")])

    @cached_property
    def _after_question(self) -> str:
        """What the template writes between a question and the reply."""
        return self._tried([self._message("user", _PROBE)]).rpartition(_PROBE)[2]

    @cached_property
    def _shown(self) -> set[str]:
        """Which of tools, tool calls and tool results the template writes."""
        question = self._message("user", "?")
        schema = {"name": _PROBE, "description": "?", "parameters": {"type": "object", "properties": {}}}
        call = {"type": "function", "id": "call00001", "function": {"name": f"{_PROBE}_call", "arguments": {}}}
        calling = self._message("assistant", "") | {"tool_calls": [call]}
        result = self._message("tool", f"{_PROBE}_result") | {"tool_call_id": "call00001", "name": "f"}
        episode = self._tried([question, calling, result])
        shown = {
            "tools": _PROBE in self._tried([question], [{"type": "function", "function": schema}]),
            "tool calls": f"{_PROBE}_call" in episode,
            "tool results": f"{_PROBE}_result" in episode,
        }
        return {kind for kind, is_shown in shown.items() if is_shown}

    @cached_property
    def _image_placeholder(self) -> str:
        """What the model's own template writes for an image."""
        text = {"type": "text", "text": _PROBE}
        chat = [{"role": "user", "content": [text, {"type": "image"}, text]}]
        return self._apply(chat, template=self._own_template).split(_PROBE)[1]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        """The special tokens, and those that frame a turn: some tokenizers do not call these special."""
        frame = self._tried([self._message("user", "")])
        tokens = {
            token.content
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.special or (token.content in frame and token.content.strip() and "tool" not in token.content)
        }
        if self._guards_only_turn_ends:
            after = self._apply([self._message("user", "?"), self._message("assistant", _PROBE)], to_reply=False)
            tokens = {token for token in tokens if token in after.rpartition(_PROBE)[2]}
        spellings = sorted((token for token in tokens if len(token) > 1 and token not in _THINKING), reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


def _template_kwargs(text: str) -> dict[str, Any]:
    try:
        kwargs = json.loads(text or "{}")
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise RunError(
            f"""--chat_template_kwargs {text} is not a JSON object, such as '{{"enable_thinking": false}}'"""
        )
    for name in kwargs:
        if name in _OUR_ARGUMENTS:
            raise RunError(f"--chat_template_kwargs cannot set {name}, which the run sets itself")
    return kwargs


def _without_system_role(messages: Sequence[Message]) -> Sequence[Message]:
    """The system's text goes to the head of the first question."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    if not system:
        return messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": "\n\n".join([*system, rest[0]["content"]])}, *rest[1:]]
    return [{"role": "user", "content": "\n\n".join(system)}, *rest]


def with_image_marks(messages: Sequence[Message], images: int) -> list[Message]:
    """Images that no mark stands for go before the first question."""
    unplaced = images - sum(message["content"].count(IMAGE) for message in messages)
    marked = []
    for message in messages:
        if unplaced > 0 and message["role"] == "user":
            message, unplaced = message | {"content": IMAGE * unplaced + message["content"]}, 0
        marked.append(message)
    return marked


def _with_image_parts(messages: Sequence[Message], images: int) -> list[Message]:
    """Each content as a list of texts and images. Marks beyond the first `images` are text."""
    messages = [message | {"content": message.get("content") or ""} for message in messages]
    chat = []
    for message in with_image_marks(messages, images):
        pieces = message["content"].split(IMAGE, images)
        images -= len(pieces) - 1
        parts = []
        for number, piece in enumerate(pieces):
            if number > 0:
                parts.append({"type": "image"})
            if piece or len(pieces) == 1:
                parts.append({"type": "text", "text": piece})
        chat.append(message | {"content": parts})
    return chat
