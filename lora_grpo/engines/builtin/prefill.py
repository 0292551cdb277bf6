"""Reading prompts and the worlds' answers, each shared token once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lora_grpo.engines.builtin.rows import Row
from lora_grpo.layers import decoder, segments
from lora_grpo.layers.head import Head
from lora_grpo.layers.models import Base
from lora_grpo.layers.segments import Segment
from lora_grpo.layers.tree import Tree
from lora_grpo.records import Prompt

_PASS_TOKENS = 1024  # unless one segment is longer
_LONG_BEGINNING = 128  # tokens. A shorter one is copied to each prompt, which saves a third store's operations


def example(model: Any) -> Segment:
    """One computed token."""
    token = Segment([0])
    decoder.hidden_states(model, None, Tree([token], decoder.device(model), keep=True))
    return token


def long_beginning(prompts: Sequence[Prompt], image_token: int | None) -> Segment | None:
    """What all of these prompts begin with, if that is long."""
    roots = {last.lineage()[0] for last in segments.of_prompts(prompts, image_token)}
    root = roots.pop()
    return root if not roots and len(prompts) > 1 and len(root.ids) >= _LONG_BEGINNING else None


class Prefill:
    def __init__(self, model: Any, base: Base, head: Head) -> None:
        self._model, self._base, self._head = model, base, head
        self.common: Segment | None = None  # a long beginning, which is read once for the whole call

    def prompts(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> list[Segment]:
        """The last segment of each row's prompt. Rows of one group with equal prompts get the same one."""
        keys = [(row.request, tuple(row.turn.prompt.ids), tuple(row.turn.prompt.images)) for row in rows]
        distinct = {key: row.turn.prompt for key, row in zip(keys, rows, strict=True)}
        prompts, token = list(distinct.values()), self._base.image_token
        if prompts and not self.common:  # an agent's prompts may have nothing in common with the data's
            self.common = long_beginning([*prompts, *to_come], token) or long_beginning(prompts, token)
        lasts = dict(zip(distinct, segments.of_prompts(prompts, token, self.common), strict=True))
        return [lasts[key] for key in keys]

    def logits(self, lasts: Sequence[Segment]) -> Tensor:
        """After each of these segments. They and all above them keep their keys, values and states."""
        passes: list[list[Segment]] = []
        room = 0
        for segment in segments.still_needed(lasts):
            if len(segment.ids) > room:
                passes.append([])
                room = _PASS_TOKENS
            passes[-1].append(segment)
            room -= len(segment.ids)
        ends: dict[Segment, Tensor] = {}
        for some in passes:
            tree = Tree(some, decoder.device(self._model), keep=True)
            hidden = decoder.hidden_states(self._model, self._base.images, tree)
            places = [tree.first[segment] + len(segment.ids) - 1 for segment in some]
            ends.update(zip(some, hidden[places], strict=True))
        number = {last: number for number, last in enumerate(dict.fromkeys(lasts))}
        return self._head.logits(torch.stack([ends[last] for last in number]))[[number[last] for last in lasts]]
