"""--teacher: on-policy distillation (Agarwal et al. 2024). A teacher grades each token of the policy's replies.

This is an annotator: it gives each reply the column `teacher`, and `grpo.pass_loss` does the rest. The teacher is
another model with the same tokenizer, sharded as the policy is, or an adapter on the run's own base.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lora_grpo import ranks
from lora_grpo.adapters import Adapter
from lora_grpo.errors import RunError, notice
from lora_grpo.model import adapter_files
from lora_grpo.model.loading import Base
from lora_grpo.model.sharded import Policy
from lora_grpo.records import Group, Prompt, Reply

if TYPE_CHECKING:
    from options import Options


def describe_teacher(student: Base, opts: Options, describe: Callable[[Options, str], Base]) -> Base | None:
    """The teacher's model, checked before any weights load; None if the teacher is an adapter."""
    if adapter_files.is_adapter(opts.teacher):
        if opts.init_lora_weights == "loftq":
            raise RunError(f"--teacher {opts.teacher} is an adapter on the base that --init_lora_weights loftq rounds")
        return None
    base = describe(replace(opts, pretrain=opts.teacher), "--teacher")
    ours, theirs = student.tokenizer.get_vocab(), base.tokenizer.get_vocab()
    # A family's larger models often pad the vocabulary, and a tuned one may add a few tokens at its end.
    shorter, longer = sorted((ours, theirs), key=len)
    if differing := [token for token, number in shorter.items() if longer.get(token) != number]:
        raise RunError(
            f"--teacher {opts.teacher} has another tokenizer than --pretrain {student.name}: they differ in "
            f"{len(differing):,} tokens, such as {min(differing)!r}. Choose a teacher of the same family."
        )
    return base


def bytes_a_rank(base: Base | None) -> float:
    """Of a teacher's weights, for the memory plan. An adapter's are too few to count."""
    return sum(weight.nbytes for weight in base.skeleton().parameters()) / ranks.size() if base else 0


class Teacher:
    def __init__(
        self,
        policy: Policy,
        base: Base | None,
        opts: Options,
        shard: Callable[[Any, Base], object],
        scored: Callable[..., list[Tensor]],
    ) -> None:
        """`base` is from `describe_teacher`. The functions are `policy.shard` and `packing.scored`."""
        self._policy, self._opts, self._scored = policy, opts, scored
        self._adapter: Adapter = {}
        plain = replace(base or policy.base, four_bits=None).skeleton()  # packed weights do not show their shapes
        if base:
            self._base, self._model = base, base.weights() if ranks.rank() == 0 else base.skeleton()
            shard(self._model.requires_grad_(False), base)
            notice(
                f"Teacher: {base.name}, {plain.num_parameters():,} parameters{', in 4 bits' if base.four_bits else ''}"
            )
        else:
            self._base, self._model = policy.base, policy.model
            adapter_files.check_base(
                opts.teacher, "--teacher", policy.base.name, policy.fingerprint, lacks_4bit=not policy.base.four_bits
            )
            blocks = next(name for name, module in policy.model.named_modules() if module is policy.blocks)
            adapter, self._scale = adapter_files.read(opts.teacher, plain, plain.get_submodule(blocks))
            self._adapter = {name: half.to(ranks.device(), policy.base.dtype) for name, half in adapter.items()}
            notice(f"Teacher: the adapter {opts.teacher}, on the policy's own base weights")
        self._vocabulary = self._model.get_input_embeddings().num_embeddings

    def score(self, groups: Sequence[Group]) -> None:
        """Its log-probs, at the run's temperature. All ranks call this together."""
        readable = [replace(g, replies=[self._readable(g.prompt, reply) for reply in g.replies]) for g in groups]
        with self._in_place():
            opts = self._opts
            found = self._scored(self._model, self._base, readable, opts.temperature, opts, False, self._ends())
        sequences = (sequence for group in groups for _, sequence in group.sequences())
        for sequence, (logp, _) in zip(sequences, found, strict=True):
            sequence.columns["teacher"] = logp.tolist()

    def kl(self, data: object, rows: object, sampled: Callable[[], list[Group]]) -> list[list[float]]:
        """A held-out loss: for each reply, the mean over its tokens of the engine's log-prob minus the teacher's."""
        groups = sampled()  # KL is an expectation under sampling, which a greedy reply says little about
        self.score(groups)

        def mean_gap(sequences: list[tuple[Prompt, Reply]]) -> float:
            gaps = (sum(one.logprobs) - sum(one.columns["teacher"]) for _, one in sequences)
            return sum(gaps) / sum(one.length for _, one in sequences)

        played = [[mean_gap(reply.sequences(g.prompt)) for reply in g.replies if reply.ids] for g in groups]
        return [gaps for gaps in played if gaps]

    def _ends(self) -> dict[int, list[int]]:
        """Where the teacher would stop with a token of its own, that counts for the policy's end tokens.

        Such a token ends no reply of the policy's, so it gets only what the teacher gives to the policy's own.
        """
        ours = [token for token in self._policy.base.stop_ids if token < self._vocabulary]
        theirs = [token for token in self._base.stop_ids if token not in ours]
        if not (ours and theirs):
            return {}
        return {token: [token, *theirs] for token in ours} | dict.fromkeys(theirs, ours)

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        policy = self._policy
        if self._adapter:
            with policy.using(policy.bare()), policy.overlay.applied(policy.model, self._adapter, self._scale):
                yield
        else:
            yield

    def _readable(self, prompt: Prompt, reply: Reply) -> Reply:
        """The policy can sample from the padding of its vocabulary, where the teacher's may be shorter."""
        if (reply.prompt or prompt).images and not self._base.images:
            raise RunError(f"{prompt.where} has an image, but --teacher {self._base.name} is not a vision model")
        branches = [(start, self._readable(start, branch)) for start, branch in reply.branches]
        return replace(reply, ids=[min(token, self._vocabulary - 1) for token in reply.ids], branches=branches)
