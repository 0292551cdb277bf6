"""--mode chat: talk to a checkpoint, under the run's template, system prompt and tools.

Each message is sampled as an evaluation of one problem would be, so the model sees just what it saw in training.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from lora_grpo import progress, ranks
from lora_grpo.adapters import Adapter
from lora_grpo.cli import inherit
from lora_grpo.data.chat import IMAGE
from lora_grpo.data.columns import PromptTemplate
from lora_grpo.data.dataset import Prompts
from lora_grpo.errors import first_line, notice
from lora_grpo.logs import trajectories
from lora_grpo.logs.evaluation import Sample
from lora_grpo.model.sharded import Policy
from lora_grpo.records import Prompt, Reply, Sampling, Source

if TYPE_CHECKING:
    from options import Options

_HELP = '''Type a message, or put several lines between two lines of """. Ctrl-D ends the chat.
  /new         forget the conversation
  /base        show the base model's answer too, or stop that
  /sample      sample at the run's temperature, or answer greedily again
  /image FILE  add a picture to the next message'''
_ROWS = 100  # of each source that are read, to find one that fits
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with which a reply could command the terminal


@contextmanager
def options(opts: Options) -> Iterator[Options]:
    """A run's options without what a chat need not load. Nothing is scored, and the user is the environment."""
    unused: dict[str, Any] = dict.fromkeys(inherit.NOT_IN_CHAT, "") | {"rewards": ("format",)}  # it needs no answer
    opts = replace(opts, eval_steps=0, eval_holdout=None, **unused)
    with tempfile.TemporaryDirectory() as folder:  # so that a chat with no run leaves no new folder
        yield replace(opts, max_samples=_ROWS, save_path=opts.save_path or folder)


class ChatSession:
    """All ranks call its methods together, and rank 0 reads the input. `send` gives the engine an adapter."""

    def __init__(
        self, data: Prompts, sample: Sample, policy: Policy, send: Callable[[Adapter], object], opts: Options
    ) -> None:
        self._data, self._sample, self._policy, self._send, self._opts = data, sample, policy, send, opts
        self._first = data[data.indices[0]]  # the data may have a system prompt and tools of its own
        self._seeds = count()
        self._shows_base = self._is_sampled = False
        self._forget()

    def run(self) -> None:
        self._send(self._policy.adapter)
        notice(f"\n{_HELP}")
        while (text := ranks.gather(_typed() if ranks.rank() == 0 else None)[0]) is not None:
            try:
                if re.match(r"/[a-z]+( |$)", text):
                    self._obey(*text.partition(" ")[::2])
                elif text:
                    self._answer(text)
            except (ValueError, TemplateError) as error:  # a picture or a chat that cannot be used
                notice(first_line(error))

    def _obey(self, command: str, argument: str) -> None:
        if command == "/new":
            self._forget()
        elif command == "/base":
            self._shows_base = not self._shows_base
            notice("The base model answers too." if self._shows_base else "The base model is silent.")
        elif command == "/sample":
            self._is_sampled = not self._is_sampled
            notice(f"Temperature {self._opts.temperature:g}." if self._is_sampled else "Greedy.")
        elif command == "/image" and self._data.chat.images:
            self._new_images.append(self._data.chat.images.checked_bytes(Path(argument.strip()).expanduser()))
        else:
            notice("This model takes no pictures." if command == "/image" else _HELP)

    def _forget(self) -> None:
        self._messages = [message for message in self._first.messages if message["role"] == "system"]
        self._images: list[Source] = []
        self._new_images: list[Source] = []

    def _answer(self, text: str) -> None:
        template = PromptTemplate(self._opts.prompt_template)
        if len(template.names) == 1 and not any(message["role"] == "user" for message in self._messages):
            text = template.fill({template.names[0]: text})
        marks = IMAGE * max(0, len(self._new_images) - text.count(IMAGE))
        messages = [*self._messages, {"role": "user", "content": marks + text}]
        blank = replace(self._first, where="the chat", images=self._images + self._new_images, answer="", row={})
        prompt = self._data.with_messages(blank, messages)
        if len(prompt.ids) > self._opts.prompt_max_len:
            raise ValueError(
                f"The chat has {len(prompt.ids)} tokens, and --prompt_max_len is {self._opts.prompt_max_len}: "
                "/new begins another."
            )
        seed = next(self._seeds)
        reply = self._reply(prompt, seed)
        self._show("model", reply)
        self._messages, self._images, self._new_images = messages + reply.messages, prompt.images, []
        if self._shows_base:
            self._send(self._policy.bare())
            self._show("base", self._reply(prompt, seed))
            self._send(self._policy.adapter)

    def _reply(self, prompt: Prompt, seed: int) -> Reply:
        opts, stop_ids = self._opts, self._policy.base.stop_ids
        temperature = opts.temperature if self._is_sampled else 0.0
        sampling = Sampling(1, opts.generate_max_len, temperature, opts.top_p, stop_ids, tuple(opts.stop))
        rows: Any = {seed: prompt}  # a row's number makes its seed
        ranks.now_in("the reply")
        return self._sample(rows, [seed], sampling, {}, 0)[0].replies[0]

    def _show(self, who: str, reply: Reply) -> None:
        said = trajectories.transcript(reply)
        if not reply.finished:
            said += f" [cut off: --generate_max_len is {self._opts.generate_max_len}]"
        notice(f"{who}> " + _CONTROL.sub(lambda found: repr(found[0])[1:-1], said))


def _typed() -> str | None:
    """The next message, and None at the end. `input` may use readline, which a signal would leave without echo."""
    progress.hide()
    if sys.stdin.isatty():
        print("\nyou> ", end="", flush=True)
    lines = (line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in sys.stdin.buffer)
    line = next(lines, None)
    if line == '"""':
        line = "\n".join(takewhile(lambda more: more != '"""', lines))
    return line and line.strip()
