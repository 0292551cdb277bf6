"""Reading prompts and the worlds' answers, each shared token once."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from lora_grpo.engines.builtin.scheduler import Row
from lora_grpo.model import prefix_sharing, segments
from lora_grpo.model.head import Head
from lora_grpo.model.loading import Base
from lora_grpo.model.segments import Segment
from lora_grpo.model.tree import Tree
from lora_grpo.records import Prompt, Request, Source

_PASS_TOKENS = 1024  # unless one segment is longer
_LONG_BEGINNING = 128  # tokens. A shorter one is copied to each prompt, which saves a third store's operations

_Key = tuple[Request, tuple[Source, ...], tuple[int, ...]]  # a group, and the images and ids of one of its prompts


def example(model: Any) -> Segment:
    """One computed token."""
    token = Segment([0])
    prefix_sharing.hidden_states(model, None, Tree([token], prefix_sharing.device(model), keep=True))
    return token


def long_prefix(prompts: Sequence[Prompt], image_token: int | None) -> Segment | None:
    """What all of these prompts begin with, if that is long."""
    roots = {last.lineage()[0] for last in segments.of_prompts(prompts, image_token)}
    root = roots.pop()
    return root if not roots and len(prompts) > 1 and len(root.ids) >= _LONG_BEGINNING else None


class Prefill:
    def __init__(self, model: Any, base: Base, head: Head) -> None:
        self._model, self._base, self._head = model, base, head
        self.common: Segment | None = None  # a long beginning, which is read once for the whole call
        # For as long as something else holds them. An agent's rows may come late, or with a prompt that has grown.
        self._lasts: WeakValueDictionary[_Key, Segment] = WeakValueDictionary()
        self._ends: WeakKeyDictionary[Segment, Tensor] = WeakKeyDictionary()  # the hidden state of the last token

    def prompts(self, rows: Sequence[Row], to_come: Sequence[Prompt]) -> list[Segment]:
        """The last segment of each row's prompt. Rows of one group with equal prompts get the same one."""
        keys = [(row.request, tuple(row.turn.prompt.images), tuple(row.turn.prompt.ids)) for row in rows]
        distinct = {key: row.turn.prompt for key, row in zip(keys, rows, strict=True)}
        lasts = {key: last for key in distinct if (last := self._going_on(key))}
        new = {key: prompt for key, prompt in distinct.items() if key not in lasts}
        prompts, token = list(new.values()), self._base.image_token
        if prompts and not self.common:  # an agent's prompts may have nothing in common with the data's
            self.common = long_prefix([*prompts, *to_come], token) or long_prefix(prompts, token)
        lasts.update(zip(new, segments.of_prompts(prompts, token, self.common), strict=True))
        self._lasts.update(lasts)
        return [lasts[key] for key in keys]

    def _going_on(self, key: _Key) -> Segment | None:
        """A prompt's last segment, if it begins with an earlier prompt of its group."""
        ids = key[2]
        earlier = [last for old, last in self._lasts.items() if old[:2] == key[:2] and old[2] == ids[: last.end]]
        longest = max(earlier, key=lambda last: last.end, default=None)
        return Segment(list(ids[longest.end :]), longest) if longest and longest.end < len(ids) else longest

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
        for some in passes:
            tree = Tree(some, prefix_sharing.device(self._model), keep=True)
            hidden = prefix_sharing.hidden_states(self._model, self._base.images, tree)
            places = [tree.first[segment] + len(segment.ids) - 1 for segment in some]
            self._ends.update(zip(some, hidden[places], strict=True))
        number = {last: number for number, last in enumerate(dict.fromkeys(lasts))}
        return self._head.logits(torch.stack([self._ends[last] for last in number]))[[number[last] for last in lasts]]
