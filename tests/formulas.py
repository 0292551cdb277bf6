"""Each objective's gradient, written plainly over transformers and PEFT."""

import json

import pytest
import torch
from support import (
    assert_close,
    at_start,
    metrics,
    plain_distributions,
    plain_logprobs,
    plain_model,
    replies,
    stored,
)


def advantages(found, estimator):
    values = []
    for reply in found:
        group = torch.tensor([r["reward"] for r in found if r["prompt_index"] == reply["prompt_index"]]).double()
        if estimator == "rloo":
            values.append(reply["reward"] - (group.sum() - reply["reward"]) / (len(group) - 1))
        elif len(set(group.tolist())) == 1:
            values.append(torch.tensor(0.0).double())
        else:
            values.append((reply["reward"] - group.mean()) / (group.std() + 1e-6 if estimator == "group_norm" else 1))
    if estimator == "reinforce_baseline":
        by_token = torch.stack([value for value, r in zip(values, found, strict=True) for _ in r["logprobs"]])
        values = [(value - by_token.mean()) / by_token.std(correction=0) for value in values]
    return [float(value) for value in values]


def assert_formula(model, out, teacher=None, pixels=lambda reply: None):
    """The first update of a ONE_GRADIENT run, where every ratio is 1."""
    opts, found = json.loads((out / "options.json").read_text()), replies(out, 1)
    policy = plain_model(model, out / "final_ckpt")
    weights, kl = at_start(policy, out), []
    for reply, advantage in zip(found, advantages(found, opts["advantage_estimator"]), strict=True):
        whole = plain_distributions(policy, reply, 0.7, pixels(reply))
        logp = whole.gather(1, torch.tensor(reply["response_ids"])[:, None])[:, 0]
        if teacher:
            kl.append((logp - plain_logprobs(teacher, reply, 0.7, pixels(reply))).detach())
            advantage = advantage - opts["teacher_coef"] * kl[-1]
        losses = -advantage * logp + opts["entropy_coef"] * (whole.exp() * whole).sum(-1)
        tokens = sum(len(other["logprobs"]) for other in found if other["finished"] or not opts["mask_truncated"])
        if opts["loss_agg_mode"] == "seq-mean-token-sum-norm":
            tokens = len(found) * opts["generate_max_len"]
        if reply["finished"] or not opts["mask_truncated"]:
            (losses.sum() / tokens).backward()
    assert_close({n: 10 * t for n, t in stored(out, "exp_avg").items()}, {n: w.grad for n, w in weights.items()})
    if teacher:
        assert metrics(out)[-1]["actor/teacher_kl"] == pytest.approx(torch.cat(kl).mean().item(), abs=1e-4)
