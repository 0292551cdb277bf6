"""The teacher of on-policy distillation. It scores the policy's replies, and `grpo.pass_loss` does the rest.

It is another model with the same tokenizer, sharded as the policy is, or an adapter on the run's own base.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lora
import models
import packing
import policy_model
import ranks
from engine import Group
from errors import RunError, notice
from models import Base
from options import Options
from policy_model import Policy


def describe(student: Base, opts: Options) -> Base | None:
    """The teacher's model, checked before any weights load; None if the teacher is an adapter."""
    if lora.is_adapter(opts.teacher):
        if opts.init_lora_weights == "loftq":
            raise RunError(f"--teacher {opts.teacher} is an adapter on the base that --init_lora_weights loftq rounds")
        return None
    base = models.describe(replace(opts, pretrain=opts.teacher), flag="--teacher")
    ours, theirs = student.tokenizer.get_vocab(), base.tokenizer.get_vocab()
    # A family's larger models often pad the vocabulary, and a tuned one may add a few tokens at its end.
    shorter, longer = sorted((ours, theirs), key=len)
    if differing := [token for token, number in shorter.items() if longer.get(token) != number]:
        raise RunError(
            f"--teacher {opts.teacher} has another tokenizer than --pretrain {student.name}: they differ in "
            f"{len(differing):,} tokens, such as {min(differing)!r}. Choose a teacher of the same family."
        )
    return base


class Teacher:
    def __init__(self, policy: Policy, opts: Options) -> None:
        self._policy, self._opts = policy, opts
        self._adapter: lora.Adapter = {}
        if base := describe(policy.base, opts):
            self._base, self._model = base, base.weights() if ranks.rank() == 0 else base.skeleton()
            policy_model.prepare(self._model.requires_grad_(False), base)
            notice(f"Teacher: {base.name}, {self._model.num_parameters():,} parameters")
        else:
            self._base, self._model = policy.base, policy.model
            adapter, self._scale = lora.read(opts.teacher, policy.model)
            self._adapter = {name: half.to(ranks.device(), policy.base.dtype) for name, half in adapter.items()}
            notice(f"Teacher: the adapter {opts.teacher}, on the policy's own base weights")

    def score(self, groups: Sequence[Group]) -> None:
        """Give each reply its `teacher_logprobs`, at the run's temperature. All ranks call this together."""
        groups = [replace(group, replies=[reply for reply in group.replies if reply.ids]) for group in groups]
        readable = [self._readable(group) for group in groups]
        with self._in_place() as model:
            found = packing.scored(model, self._base, readable, self._opts.temperature, self._opts, False, self._ends())
        for reply, (logp, _) in zip((reply for group in groups for reply in group.replies), found, strict=True):
            reply.teacher_logprobs = logp.tolist()

    def _ends(self) -> dict[int, list[int]]:
        """Where the teacher would stop with a token of its own, that counts for the policy's end tokens.

        Such a token ends no reply of the policy's, so it gets only what the teacher gives to the policy's own.
        """
        size = self._model.get_input_embeddings().num_embeddings
        ours = [token for token in self._policy.base.stop_ids if token < size]
        theirs = [token for token in self._base.stop_ids if token not in ours]
        if not (ours and theirs):
            return {}
        return {token: [token, *theirs] for token in ours} | dict.fromkeys(theirs, ours)

    @contextmanager
    def _in_place(self) -> Iterator[Any]:
        policy = self._policy
        if not self._adapter:
            yield self._model
            return
        bare = policy.start if policy.start and policy.settings.carves_base else policy.switched_off()
        with policy.using(bare), policy.overlay.applied(policy.model, self._adapter, self._scale):
            yield policy.model

    def _readable(self, group: Group) -> Group:
        """The policy can sample from the padding of its vocabulary, where the teacher's may be shorter."""
        if group.prompt.images and not self._base.images:
            raise RunError(f"{group.prompt.where} has an image, but --teacher {self._base.name} is not a vision model")
        last = self._model.get_input_embeddings().num_embeddings - 1
        replies = [replace(reply, ids=[min(token, last) for token in reply.ids]) for reply in group.replies]
        return replace(group, replies=replies)
