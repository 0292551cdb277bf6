"""The chat renderer: messages to the text and the tokens that a model reads, for prompts, warm-ups and agents.

What a message says stays text. Where it spells one of the model's special tokens, `render` puts a
noncharacter inside the spelling, and `encode` cuts the text there, so that no special token forms.

Nothing here knows a family of models. What a template can do is found out by rendering a small chat and looking for a
marker in the result. So `render` loses nothing: it repairs a chat that the template would not keep whole, or names what
has no place (`repairs.py`). `turns.py` cuts what it writes into the policy's turns and the rest.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError, TemplateSyntaxError

from lora_grpo.data import repairs
from lora_grpo.data.repairs import THOUGHT, Outline
from lora_grpo.errors import RunError, first_line
from lora_grpo.grading.thinking import MARKUPS, THINK, ThinkingMarkup
from lora_grpo.model.hooks import Images
from lora_grpo.records import Message
from lora_grpo.text import read_text

if TYPE_CHECKING:
    from options import Options

IMAGE = "<image>"  # where an image stands in a message
CUT = "\ufdd0"  # Unicode sets it aside for a program's own use
THOUGHT_NAMES = (THOUGHT, "reasoning", "thinking")  # data has any of them, and each template reads one

_SHAPES = 4096  # of chats, whose repairs are remembered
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
        reads_hermes = not getattr(tokenizer, "response_template", None)
        self._plan = lru_cache(_SHAPES)(partial(repairs.plan, self._written, reads_hermes))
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
        """The chat as text for `encode`. Contents are strings, whose first `images` marks stand for images.

        Raises TemplateError if the template refuses the chat, or would leave out a part of it.
        """
        if images and not self.images:
            raise ValueError(
                "this row has an image, but --pretrain is not a vision model (--images_key none leaves images out)"
            )
        needed, lost = self._plan(repairs.shape_of(messages), len(tools), add_generation_prompt)
        if lost:
            raise no_place_for(lost)
        text = self._written(repairs.repaired(messages, needed), tools, add_generation_prompt, images)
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

    def as_text(self, value: Any) -> Any:
        """`value` with a cut in every special token that it spells."""
        if isinstance(value, str):
            return self._special.sub(with_cut, value)
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(item) for item in value]
        return value

    def _written(self, messages: Sequence[Message], tools: Sequence[Any], to_reply: bool, images: int = 0) -> str:
        """The messages in the form that this template takes, and through it, with no check."""
        if not self.template:
            return self._joined(messages, images)
        chat = [{key: self.as_text(value) for key, value in message.items()} for message in messages]
        for message in chat:
            message["content"] = message.get("content") or ""
            if THOUGHT in message:
                message |= dict.fromkeys(THOUGHT_NAMES, message[THOUGHT])
        if self.images:  # a mark may be a special token's spelling, so the parts are made from the text without cuts
            for message, parted in zip(chat, _with_image_parts(messages, images), strict=True):
                parts = self.as_text(parted["content"])
                message["content"] = parts if self.reads_parts else self._flattened(parts)
        return self._apply(chat, self.as_text(tools), to_reply)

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

    def _tried(self, chat: list[Message]) -> str:
        """What the template writes; nothing if it refuses."""
        try:
            return self._apply(chat) if self.template else ""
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
        return repairs.keeps(self._written, Outline("system"), Outline("user"))

    @cached_property
    def calls_a_turn(self) -> int:
        """How many of a turn's calls the template writes: none, one, or 2 for any number."""
        return sum(repairs.keeps(self._written, *repairs.calling(count)) for count in (1, 2))

    @cached_property
    def wraps_results(self) -> bool:
        """Whether the template puts a tool's result between Hermes' tags."""
        return "<tool_response>" in str(self.template)

    @cached_property
    def thinking(self) -> ThinkingMarkup | None:
        """The markup of the model's thoughts, if its template knows of any."""
        return next((markup for markup in MARKUPS if markup.opens in str(self.template)), None)

    @cached_property
    def _after_question(self) -> str:
        """What the template writes between a question and the reply."""
        return self._tried([self._message("user", _PROBE)]).rpartition(_PROBE)[2]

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
        tokens -= {THINK.opens, THINK.closes}  # special in some models, but prompts name them, and they end no turn
        spellings = sorted((token for token in tokens if len(token) > 1), reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


def no_place_for(what: str) -> TemplateError:
    return TemplateError(
        f"the chat template has no place for {what}: give a --chat_template that has, such as examples/tools.jinja for "
        "ChatML models"
    )


def with_cut(token: re.Match[str]) -> str:
    return token[0][0] + CUT + token[0][1:]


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


def with_image_marks(messages: Sequence[Message], images: int) -> list[Message]:
    """Images that no mark stands for go before the first question."""
    unplaced = images and images - sum(message["content"].count(IMAGE) for message in messages)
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
