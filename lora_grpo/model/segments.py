"""Tokens as a tree: a segment is a run of them, and continues another segment or none.

A reply continues its prompt, and a prompt continues whatever prefix it has in common with others:

    system prompt -+- question 1 -+- reply 1
                   |              +- reply 2
                   +- question 2 -+- reply 3

The trainer and the built-in engine both compute each segment once. This file only builds the tree; it runs no model.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lora_grpo.records import Prompt, Reply

# Prompts share whole blocks of this many tokens. A shorter segment would save less than it costs.
BLOCK = 16


@dataclass(eq=False)
class Segment:
    ids: list[int]
    parent: Segment | None = None
    image_prompt: Prompt | None = None  # the prompt that ends here, if it has images; all of them lie in this segment
    start: int = field(init=False)  # how many tokens come before it
    shift: int = 0  # the next token's position minus its place, since Qwen's images take fewer positions than tokens
    # Only the built-in engine fills these, by layer, so that a later pass can continue the segment.
    keys_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # each [heads, tokens, dim]
    states: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)  # of recurrent layers, after the last token

    def __post_init__(self) -> None:
        self.start = self.parent.end if self.parent else 0

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    @property
    def computed(self) -> bool:
        return bool(self.keys_values or self.states)

    def lineage(self) -> list[Segment]:
        """All that its tokens can see: from the root down to itself."""
        found = [self]
        while found[-1].parent:
            found.append(found[-1].parent)
        return found[::-1]


def blocks(prompt: Prompt, image_token: int | None) -> list[tuple[int, ...]]:
    """What a prompt can share with others. Equal image tokens stand for different images, so it stops before them."""
    end = prompt.ids.index(image_token) if prompt.images and image_token is not None else len(prompt.ids) - 1
    return [tuple(prompt.ids[start : start + BLOCK]) for start in range(0, end - BLOCK + 1, BLOCK)]


def of_prompts(prompts: Sequence[Prompt], image_token: int | None, known: Segment | None = None) -> list[Segment]:
    """The last segment of each prompt. A prefix that several have in common is one segment above them.

    `known` is such a prefix from an earlier call. The prompts that begin with it continue it.
    """
    numbers: dict[tuple[int, tuple[int, ...]], int] = {}  # a number for each different prefix
    roots = [known if known and _continues(prompt, known, image_token) else None for prompt in prompts]
    routes = []  # of each prompt, the number of its prefix after each block: a path in a trie
    for prompt, root in zip(prompts, roots, strict=True):
        route = [-2 if root else -1]
        for block in blocks(prompt, image_token)[root.end // BLOCK if root else 0 :]:
            route.append(numbers.setdefault((route[-1], block), len(numbers)))
        routes.append(route[1:])
    users = Counter(number for route in routes for number in route)

    common: dict[int, Segment] = {}
    lasts = []
    for prompt, parent, route in zip(prompts, roots, routes, strict=True):
        first = start = parent.end if parent else 0
        counts = [users[number] for number in route] + [1]
        for depth, number in enumerate(route):
            if counts[depth + 1] < counts[depth]:  # some prompts part ways after this block
                if number not in common:
                    common[number] = Segment(prompt.ids[start : first + (depth + 1) * BLOCK], parent)
                parent = common[number]
                start = parent.end
        lasts.append(Segment(prompt.ids[start:], parent, prompt if prompt.images else None))
    return lasts


def of_replies(replies: Sequence[Reply], prompt: Segment) -> list[Segment]:
    """The last segment of each. What an agent's paths have in common before they fork is a segment above them.

    A reply's last token predicts nothing, so it is left out.
    """
    forks = sorted({tuple(reply.ids[: reply.forked_at]) for reply in replies if reply.forked_at}, key=len)
    common: dict[tuple[int, ...], Segment] = {}
    lasts = []
    for reply in replies:
        ids, parent = reply.ids[:-1], prompt
        for fork in forks:
            if tuple(ids[: len(fork)]) == fork:
                parent = common.setdefault(fork, Segment(ids[parent.end - prompt.end : len(fork)], parent))
        lasts.append(Segment(ids[parent.end - prompt.end :], parent))
    return lasts


def _continues(prompt: Prompt, root: Segment, image_token: int | None) -> bool:
    return prompt.ids[: root.end] == root.ids and len(blocks(prompt, image_token)) * BLOCK >= root.end


def still_needed(lasts: Iterable[Segment]) -> list[Segment]:
    """These segments and those above them, each once and after its parent, without the ones already computed."""
    return list(dict.fromkeys(segment for last in lasts for segment in last.lineage() if not segment.computed))
