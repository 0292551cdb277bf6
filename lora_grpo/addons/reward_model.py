"""The reward `model`: the logit of --reward_pretrain, a sequence classifier with one label.

Each rank holds it whole on its own device, and scores the groups that it has sampled, each as a batch.
"""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import transformers
from jinja2 import TemplateError

from lora_grpo import ranks
from lora_grpo.data.chat import Chat
from lora_grpo.errors import RunError, first_line, notice
from lora_grpo.grading.shown import final_answer, own_question
from lora_grpo.model import adapter_files
from lora_grpo.records import Prompt, Reply

if TYPE_CHECKING:
    from options import Options

_TOKENS = 4096  # of a batch, with its padding, unless --micro_train_tokens says otherwise


class RewardModel:
    """A `rewards.GroupScorer`."""

    def __init__(self, opts: Options) -> None:
        """This checks all but the weights, which `load` reads."""
        self._name = os.path.expanduser(opts.reward_pretrain)
        self._flag, self._most_tokens = f"--reward_pretrain {opts.reward_pretrain}", opts.micro_train_tokens or _TOKENS
        if adapter_files.is_adapter(self._name):
            raise RunError(
                f"{self._flag} is a LoRA adapter. Merge it into its base with PEFT's merge_and_unload(), save that "
                "model with its tokenizer, and give that folder."
            )
        try:
            config = transformers.AutoConfig.from_pretrained(self._name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, mistral_format=False)
        except (ImportError, OSError, ValueError) as error:
            raise RunError(
                f"{self._flag} is not a model folder or Hub model that loads: {first_line(error)}"
            ) from error
        if config.num_labels != 1:
            kind = ", ".join(config.architectures or [config.model_type])
            raise RunError(f"{self._flag} ({kind}) is not a sequence classifier with one label")
        if not tokenizer.chat_template:
            raise RunError(f"{self._flag} has no chat template: put a chat_template.jinja in its folder")
        own = replace(opts, chat_template="", chat_template_kwargs="", reply_prefix="")
        self._chat = Chat(tokenizer, None, own, guards_only_turn_ends=True)
        self._config = config
        self._context = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._worker = ThreadPoolExecutor(1)  # the event loop has episodes to serve meanwhile

    def count_parameters(self) -> int:
        with suppress(ValueError), torch.device("meta"):  # loading it will say what is wrong
            return transformers.AutoModelForSequenceClassification.from_config(self._config).num_parameters()
        return 0

    def load(self, dtype: torch.dtype) -> None:
        auto = transformers.AutoModelForSequenceClassification
        hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        try:
            model, report = auto.from_pretrained(self._name, dtype=dtype, output_loading_info=True)
        except (OSError, ValueError) as error:
            raise RunError(f"cannot load {self._flag}: {first_line(error)}") from error
        finally:
            transformers.logging.set_tqdm_hook(hook)
        if missing := report["missing_keys"]:
            raise RunError(f"{self._flag} has no weights for {min(missing)}, so its rewards would be random")
        self._model = model.eval().to(ranks.device())
        self._own_pad = model.config.get_text_config().pad_token_id
        notice(f"Reward model: {self._name}, {model.num_parameters():,} parameters")

    async def score_group(self, prompt: Prompt, replies: Sequence[Reply]) -> None:
        await asyncio.wrap_future(self._worker.submit(self._score_group, prompt, replies))

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _score_group(self, prompt: Prompt, replies: Sequence[Reply]) -> None:
        """A reply that is too long is the policy's fault, unless the question alone leaves no room."""
        rows = [self._tokens(prompt, reply, final_answer(prompt, reply)) for reply in replies]
        logits: dict[tuple[int, ...], float] = {}
        # Equal replies are scored once: rounding would part them, and a group's deviation would magnify that.
        for batch in self._batches({row for row in rows if len(row) <= self._context}):
            logits.update(zip(batch, self._logits(batch), strict=True))
        for reply, row in zip(replies, rows, strict=True):
            if row not in logits:
                leaves_room = len(self._tokens(prompt, reply, "")) < self._context
                why = f"{self._flag} reads {self._context} tokens, and {prompt.where} has {len(row)} with a reply"
                (reply.forfeit if leaves_room else reply.fail)(why)
            elif not math.isfinite(logits[row]):
                reply.fail(f"{self._flag} gave {logits[row]} on {prompt.where}: try --dtype fp32")
            else:
                reply.rewards["model"] = logits[row]

    def _tokens(self, prompt: Prompt, reply: Reply, text: str) -> tuple[int, ...]:
        chat = [*(own_question(prompt, reply) or prompt.messages), {"role": "assistant", "content": text}]
        try:
            return tuple(self._chat.encode(self._chat.render(chat, add_generation_prompt=False)))
        except TemplateError as error:
            raise RunError(f"the chat template of {self._flag} refuses {prompt.where}: {first_line(error)}") from error

    def _batches(self, rows: set[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        """The longest first, so that little is padding."""
        left = sorted(rows, key=lambda row: (-len(row), row))
        while left:
            count = max(1, self._most_tokens // len(left[0]))
            yield left[:count]
            left = left[count:]

    @torch.inference_mode()
    def _logits(self, rows: list[tuple[int, ...]]) -> list[float]:
        pad: Any = self._own_pad
        if pad is None:  # transformers reads the logit at the last token that is no padding, so it needs one
            pad = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
            self._model.config.get_text_config().pad_token_id = pad
        device, longest = self._model.device, len(rows[0])
        ids = torch.tensor([[*row, *[pad] * (longest - len(row))] for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (longest - len(row)) for row in rows], device=device)
        with torch.cuda.device(device if device.type == "cuda" else -1):  # a new thread starts on the first GPU
            return self._model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, 0].tolist()
