"""Scored groups to optimizer updates.

Every rank holds all of a step's groups, so each works out the same plan without talking: the step
is cut into updates, an update into pieces that fit a pass, and only then are pieces dealt to ranks.
The gradient therefore depends on neither the rank count nor the size of a pass.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

import fsdp
import grpo
import logprobs
import ranks
from engine import Group, Reply
from errors import RunError
from fsdp import Policy
from lora import Adapter
from options import Options
from prompts import Prompt

_Pass = list[Group]  # pieces of groups that go through the model together
_FILLER = [Group(Prompt(0, "", "", [0], [0], [], "", {}), [Reply([0], [0.0], False)])]  # stands in for an empty pass


class Trainer:
    def __init__(self, policy: Policy, opts: Options) -> None:
        self.policy, self._opts = policy, opts
        self.optimizer = torch.optim.AdamW(policy.adapter.values(), betas=(0.9, 0.95), weight_decay=opts.l2, fused=True)

    def step(self, groups: list[Group], step: int, steps: int) -> dict[str, float]:
        """Train on one rollout batch, and return its metrics."""
        opts, policy = self._opts, self.policy
        torch.manual_seed(hash((opts.seed, step, ranks.rank())) % 2**63)  # dropout repeats after a resume
        self.optimizer.param_groups[0]["lr"] = rate = grpo.learning_rate(step, steps, opts)
        updates = list(self._updates(groups))
        passes = [one for update, _ in updates for one in update]
        old: dict[int, Tensor] = {}
        reference: dict[int, Tensor] = {}
        if len(updates) * opts.max_epochs > 1 or opts.lora_dropout:  # else the training pass gives `old` for free
            old = {id(one): self._forward(one, opts.temperature, grad=False)[0] for one in passes}
        if opts.use_kl_loss:
            with policy.using(policy.start or policy.switched_off()):
                reference = {id(one): self._forward(one, opts.temperature, grad=False)[0] for one in passes}

        sums: Counter[str] = Counter()
        norms = []
        policy.set_dropout(True)
        self._move_moments(ranks.device())
        for update, weights in updates * opts.max_epochs:
            for one in update:
                sums.update(self._backward(one, weights, old.get(id(one)), reference.get(id(one)), step))
            norms.append(self._apply_gradient(step) if update else 0.0)
        self._move_moments(torch.device("cpu"))
        policy.set_dropout(False)
        return _means(sums, len(norms)) | {"actor/grad_norm": sum(norms) / len(norms), "actor/lr": rate}

    def score(self, groups: Sequence[Group], temperature: float, adapter: Adapter) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies under `adapter`, reply after reply, on every rank."""
        replies = {id(reply): number for number, reply in enumerate(_replies(groups))}
        mine: dict[int, Tensor] = {}
        with self.policy.using(adapter):
            for one in self._deal(groups):
                values = torch.stack(self._forward(one, temperature, grad=False)).cpu()
                if one:
                    parts = values.split([len(reply.ids) for reply in _replies(one)], 1)
                    mine |= {replies[id(reply)]: part for reply, part in zip(_replies(one), parts, strict=True)}
        found = {number: part for theirs in ranks.gather(mine) for number, part in theirs.items()}
        logp, entropy = torch.cat([found[number] for number in sorted(found)], 1)
        return logp, entropy

    def _updates(self, groups: list[Group]) -> Iterator[tuple[list[_Pass], dict[int, float]]]:
        """For each update, this rank's passes, and what a token of each reply counts in the mean."""
        opts, pairs = self._opts, [(group, reply) for group in groups for reply in group.replies]
        size = opts.train_batch_size or len(pairs)
        for batch in (pairs[start : start + size] for start in range(0, len(pairs), size)):
            weights = grpo.token_weights([len(reply.ids) for _, reply in batch], opts.loss_agg_mode)
            parts = [list(part) for _, part in groupby(batch, key=lambda pair: id(pair[0]))]
            # A tied group counts in the mean, but without KL it has no gradient to compute.
            work = [replace(p[0][0], replies=[r for _, r in p]) for p in parts if opts.use_kl_loss or not p[0][0].tied]
            yield self._deal(work), {id(reply): weight for (_, reply), weight in zip(batch, weights, strict=True)}

    def _deal(self, groups: Sequence[Group]) -> list[_Pass]:
        """This rank's passes. All ranks make the same number, since each pass gathers weights; some may be empty."""
        if not groups:
            return []
        default = max(4096 if ranks.device().type == "cuda" else 1024, *(2 * len(g.prompt.ids) for g in groups))
        budget, most = self._opts.micro_train_tokens or default, self._opts.micro_train_batch_size or math.inf

        def fits(one: _Pass) -> bool:
            alone = self.policy.base.shares_prompts or len(one) == 1
            return alone and self._tokens(one) <= budget and len(_replies(one)) <= most

        pieces: list[Group] = []
        for group in groups:
            pieces.append(replace(group, replies=group.replies[:1]))
            for reply in group.replies[1:]:
                if fits([grown := replace(group, replies=[*pieces[-1].replies, reply])]):
                    pieces[-1] = grown
                else:
                    pieces.append(replace(group, replies=[reply]))
        hands: list[list[_Pass]] = [[] for _ in range(ranks.size())]
        loads = [0] * ranks.size()
        for piece in sorted(pieces, key=lambda piece: -self._tokens([piece])):  # longest first, to the least busy
            rank = loads.index(min(loads))
            loads[rank] += self._tokens([piece])
            if (room := next((one for one in hands[rank] if fits([*one, piece])), None)) is not None:
                room.append(piece)
            else:
                hands[rank].append([piece])
        mine = hands[ranks.rank()]
        return mine + [[] for _ in range(max(map(len, hands)) - len(mine))]

    def _tokens(self, one: _Pass) -> int:
        if self.policy.base.shares_prompts:
            return sum(len(piece.prompt.ids) + sum(len(reply.ids) for reply in piece.replies) for piece in one)
        return sum(len(p.replies) * (len(p.prompt.ids) + max(len(reply.ids) for reply in p.replies)) for p in one)

    def _forward(self, one: _Pass, temperature: float, grad: bool) -> tuple[Tensor, Tensor]:
        base, model = self.policy.base, self.policy.model
        with torch.set_grad_enabled(grad):
            if base.shares_prompts:
                return logprobs.shared(model, base.images, one or _FILLER, temperature)
            return logprobs.plain(model, one or _FILLER, temperature)

    def _backward(
        self, one: _Pass, weights: dict[int, float], old: Tensor | None, reference: Tensor | None, step: int
    ) -> dict[str, Tensor]:
        """Add one pass to the gradient, and return the sums behind its metrics."""
        logp, entropy = self._forward(one, self._opts.temperature, grad=True)
        if not one:
            (0 * logp.sum()).backward()
            return {}
        old = logp.detach() if old is None else old
        table = [
            (sampled, reply.advantage, weights[id(reply)], piece.version == step - 1)
            for piece in one
            for reply in piece.replies
            for sampled in reply.logprobs
        ]
        sampled, advantage, weight, fresh = torch.tensor(table, device=logp.device).T  # each [tokens]
        lengths = [len(reply.ids) for reply in _replies(one)]
        losses, logged = grpo.loss(logp, old, sampled, reference, advantage, lengths, self._opts)
        loss = (losses * weight).sum()
        (loss * ranks.size()).backward()  # FSDP2 averages over ranks, and we want their sum
        sums = {tag: values.detach().sum() for tag, values in (logged | {"actor/entropy": entropy}).items()}
        gap = ((old - sampled).abs() * fresh).sum()
        return sums | {"loss": loss.detach(), "tokens": torch.tensor(len(logp)), "gap": gap, "fresh": fresh.sum()}

    def _apply_gradient(self, step: int) -> float:
        norm = fsdp.whole(
            torch.nn.utils.clip_grad_norm_(self.policy.adapter.values(), self._opts.max_norm, foreach=True)
        ).item()
        if not math.isfinite(norm):
            raise RunError(f"the gradient of step {step} is {norm}: lower --actor_learning_rate, or try --dtype fp32")
        if norm > 0:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _move_moments(self, device: torch.device) -> None:
        if self._opts.adam_offload:
            for state in self.optimizer.state.values():
                state.update({name: state[name].to(device) for name in ("exp_avg", "exp_avg_sq")})


def _replies(groups: Sequence[Group]) -> list[Reply]:
    return [reply for group in groups for reply in group.replies]


def _means(sums: Counter[str], updates: int) -> dict[str, float]:
    total: Counter[str] = Counter()
    for theirs in ranks.gather({tag: float(value) for tag, value in sums.items()}):
        total.update(theirs)
    means = {"actor/loss": total["loss"] / updates, "actor/clip_frac": 0.0}
    means |= {tag: value / total["tokens"] for tag, value in total.items() if "/" in tag}
    return means | ({"sync/logprob_gap": total["gap"] / total["fresh"]} if total["fresh"] else {})
