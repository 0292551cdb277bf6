"""Each objective's gradient in a run, against its formula. test_two_ranks.py has them on two ranks."""

import pytest
import torch
from formulas import assert_formula
from support import (
    ONE_GRADIENT,
    assert_close,
    metrics,
    plain_logprobs,
    plain_model,
    replies,
    run,
    stored,
    write_lines,
)

from lora_grpo import adapters


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", "--advantage_estimator rloo --mask_truncated"),
        ("llama", "--advantage_estimator reinforce_baseline"),
        ("llama", "--advantage_estimator group_mean --loss_agg_mode seq-mean-token-sum-norm"),
        ("gemma2", "--entropy_coef 2"),  # its logits are capped
        ("lfm2", "--entropy_coef 0.5"),  # on the plain path
    ],
)
def test_small_passes_give_the_formulas_gradient(model, family, more, tmp_path):
    assert_formula(model(family), run(model(family), tmp_path, f"{ONE_GRADIENT} --micro_train_batch_size 3 {more}"))


def test_the_entropy_bonus_moves_tied_groups(llama, tmp_path):
    tied = write_lines(tmp_path / "tied.jsonl", [{"question": f"q{i}", "tied": True} for i in range(3)])
    assert_formula(llama, run(llama, tmp_path, f"{ONE_GRADIENT} --entropy_coef 0.5 --prompt_data {tied}"))


def test_cispo_keeps_the_gradient_that_ppo_clips_away(llama, tmp_path):
    """The second update of the same replies, from the weights that the first has left."""
    more = f"{ONE_GRADIENT} --policy_loss cispo --eps_clip_high 0.05 --actor_learning_rate 1e-2"
    once, twice = run(llama, tmp_path / "once", more), run(llama, tmp_path / "twice", f"{more} --max_epochs 2")
    policy, found = plain_model(llama, once / "final_ckpt"), replies(twice, 1)
    tokens, capped = sum(len(reply["logprobs"]) for reply in found), 0
    for reply in found:
        logp = plain_logprobs(policy, reply, 0.7)
        ratio = (logp.detach() - torch.tensor(reply["logprobs"])).exp()
        (-ratio.clamp(max=1.05) @ logp * reply["advantage"] / tokens).backward()
        capped += (ratio > 1.05).sum()
    wanted = adapters.from_peft({name: w.grad for name, w in policy.named_parameters() if w.requires_grad})
    first, both = stored(once, "exp_avg"), stored(twice, "exp_avg")
    assert_close({name: 10 * (both[name] - 0.9 * first[name]) for name in both}, wanted)
    assert capped > tokens / 10


def test_failed_replies_are_in_no_baseline_and_no_divisor(llama, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "import itertools\n"
        "calls = itertools.count(1)\n"
        "def score(response, answer, row):\n"
        "    return len(response) / (next(calls) % 5)\n"
    )
    out = run(llama, tmp_path, f"{ONE_GRADIENT} --rewards {tmp_path}/flaky.py:score --entropy_coef 0.5")
    failed = [reply for reply in replies(out, 1) if reply["reward"] is None]
    assert len(failed) == 2 and not any(reply["advantage"] for reply in failed)
    write_lines(out / "trajectories/step1.jsonl", [reply for reply in replies(out, 1) if reply not in failed])
    assert_formula(llama, out)


def test_an_update_whose_replies_are_all_masked_changes_nothing(llama, tmp_path):
    out = run(llama, tmp_path, f"{ONE_GRADIENT} --mask_truncated --ignore_eos --use_kl_loss")
    row = metrics(out)[-1]
    assert row["actor/grad_norm"] == row["actor/loss"] == 0 and not stored(out, "exp_avg")
