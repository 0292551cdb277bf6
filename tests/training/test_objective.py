"""The objective against values worked out on paper, and whole steps against plain PEFT."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ONE_GRADIENT,
    adapter,
    assert_close,
    assert_plain_gradient,
    metrics,
    plain_logprobs,
    plain_model,
    replies,
    run,
    stored,
    write_lines,
)
from transformers.models.llama.modeling_llama import LlamaMLP

import grpo
import rewards
from options import Options
from trainer import Trainer


def loss(logp, old, advantage, sampled=None, reference=None, lengths=None, **options):
    logp = torch.tensor(logp, requires_grad=True)
    rest = (
        torch.tensor(old),
        torch.tensor(sampled or old),
        reference and torch.tensor(reference),
        torch.tensor(advantage),
    )
    losses, logged = grpo.loss(logp, *rest, lengths or [len(logp)], Options(**options))
    losses.sum().backward()
    return losses.tolist(), logp.grad.tolist(), logged


def test_advantages_use_the_sample_standard_deviation():
    assert grpo.advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)
    assert grpo.advantages([1, 0, 0, 0], "group_mean") == [0.75, -0.25, -0.25, -0.25]
    assert grpo.advantages([0.35] * 8) == [0.0] * 8


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=16))
def test_advantages_are_centred_and_bounded(values):
    found = grpo.advantages(values)
    assert abs(sum(found)) < 1e-5 and max(map(abs, found)) < math.sqrt(len(values))


def test_ppo_clips_only_where_the_update_would_gain():
    logp = [math.log(ratio) for ratio in (1.5, 1.5, 0.5, 0.5, 1.25)]
    losses, grad, logged = loss(logp, [0.0] * 5, [1.0, -1, 1, -1, 1])
    assert losses == pytest.approx([-1.2, 1.5, -0.5, 0.8, -1.2])
    assert grad == pytest.approx([0, 1.5, -0.5, 0, 0])
    assert logged["actor/clip_frac"].tolist() == [1, 0, 0, 1, 1]
    assert loss(logp, [0.0] * 5, [1.0, -1, 1, -1, 1], eps_clip_high=0.28)[0] == pytest.approx(
        [-1.28, 1.5, -0.5, 0.8, -1.25]
    )


def test_cispo_caps_the_weight_and_keeps_every_gradient():
    logp = [math.log(ratio) - 1 for ratio in (1.5, 1.5, 0.5, 1.25)]
    _, grad, logged = loss(logp, [-1.0] * 4, [1.0, -1, -1, 2], policy_loss="cispo", eps_clip_high=0.3)
    assert grad == pytest.approx([-1.3, 1.3, 0.5, -2.5]) and logged["actor/clip_frac"].tolist() == [1, 1, 0, 0]


def test_the_importance_weight_is_capped_at_two():
    assert loss([-1.0, -1], [-1.0, -1], [1.0, 1], sampled=[-1 - math.log(1.5), -9])[1] == pytest.approx([-1.5, -2])


def test_gspo_clips_the_geometric_mean_of_a_reply():
    losses, grad, _ = loss([0.3, -0.1, 0.5, 0.1], [0.0] * 4, [2.0] * 4, lengths=[2, 2], use_gspo=True)
    assert losses == pytest.approx([-2 * math.exp(0.1)] * 2 + [-2.4] * 2)
    assert grad == pytest.approx([-2 * math.exp(0.1)] * 2 + [0, 0])


@pytest.mark.parametrize(("estimator", "value"), [("k3", math.exp(0.5) - 1.5), ("k2", 0.125)])
def test_kl_estimators(estimator, value):
    assert loss([-1.0], [-1.0], [0.0], reference=[-0.5], kl_estimator=estimator)[0] == pytest.approx([0.01 * value])


@given(st.lists(st.sampled_from([0.0, -1e-3, -50.0, -1e4]), min_size=4, max_size=4), st.sampled_from([-3.0, 0.0, 3.0]))
def test_extreme_log_probs_leave_loss_and_gradient_finite(values, advantage):
    logp, old, sampled, reference = ([value] for value in values)
    losses, grad, logged = loss(logp, old, [advantage], sampled, reference)
    assert all(map(math.isfinite, [*losses, *grad, *torch.cat(list(logged.values())).tolist()]))


def test_warm_up_then_cosine():
    opts = Options(actor_learning_rate=1.0, lr_warmup_ratio=0.2, lr_scheduler="cosine")
    assert [grpo.learning_rate(step, 10, opts) for step in (1, 2, 3, 7)] == pytest.approx([0.5, 1, 1, 0.5])


def test_overlong_penalty_is_dapos(llama, tmp_path):
    assert [rewards.overlong(tokens, 20480, 4096) for tokens in (16384, 17408, 20480)] == [0, -0.25, -1]
    for reply in replies(run(llama, tmp_path, "--max_steps 1 --overlong_buffer --overlong_buffer_len 4"), 1):
        assert reply["reward"] == pytest.approx(reply["rewards"]["score"] - max(0, len(reply["logprobs"]) - 8) / 4)


@pytest.mark.parametrize(
    "more",
    [
        "--micro_train_batch_size 1 --top_p 0.8",
        "--micro_train_tokens 70 --use_kl_loss",
        "--micro_train_batch_size 3 --use_gspo",
        "--gradient_checkpointing --adam_offload",
        "--generate_max_len 1",
    ],
)
def test_the_gradient_is_the_same_however_it_is_computed(llama, tmp_path, more):
    assert_plain_gradient(llama, run(llama, tmp_path, f"{ONE_GRADIENT} {more}"), per_reply="gspo" in more)


def test_several_updates_with_kl_equal_a_plain_training_loop(llama, tmp_path):
    more = "--max_steps 2 --train_batch_size 6 --max_epochs 2 --use_kl_loss --init_kl_coef 0.5 --l2 0.1 --max_norm 0.5"
    out = run(llama, tmp_path, f"{more} --lr_warmup_ratio 1 --init_lora_weights false")
    policy, reference = plain_model(llama, out / "final_ckpt"), plain_model(llama, out / "final_ckpt")
    for plain in (policy, reference):
        start = {
            f"base_model.model.{n.replace('.weight', '.default.weight')}": t for n, t in stored(out, "start").items()
        }
        assert not plain.load_state_dict(start, strict=False).unexpected_keys
    weights = {n.replace(".default", ""): w for n, w in policy.named_parameters() if w.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.1)
    for step in (1, 2):
        optimizer.param_groups[0]["lr"] = 3e-3 * step / 2
        batch = [
            (r, plain_logprobs(policy, r).detach(), plain_logprobs(reference, r).detach()) for r in replies(out, step)
        ]
        for update in [batch[:6], batch[6:]] * 2:
            for reply, old, ref in update:
                logp, advantage = plain_logprobs(policy, reply), reply["advantage"]
                ratio, d = (logp - old).exp(), ref - logp
                losses = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.5 * (d.exp() - d - 1)
                (losses.sum() / sum(len(old) for _, old, _ in update)).backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(adapter(out), weights)
    assert metrics(out)[-1]["actor/clip_frac"] > 0 and metrics(out)[-1]["actor/kl"] > 0


def test_old_log_probs_cost_a_pass_only_after_the_first_update_and_none_from_the_engine(llama, tmp_path, monkeypatch):
    real, scored = Trainer._logprobs, []
    monkeypatch.setattr(Trainer, "_logprobs", lambda trainer, batch: scored.append(batch) or real(trainer, batch))
    more = f"{ONE_GRADIENT} --train_batch_size 4 --max_epochs 2"
    own = run(llama, tmp_path / "own", more)
    assert sum(len(batch.replies) for batch in scored) == 8
    scored.clear()
    from_engine = run(llama, tmp_path / "engine", f"{more} --old_from_engine")
    assert not scored and metrics(from_engine)[0]["actor/clip_frac"] > 0
    assert_close(adapter(from_engine), adapter(own), 1e-3)


def test_a_step_without_gradient_leaves_weights_and_moments_alone(llama, tmp_path):
    rows = [{"question": f"q{i}", "tied": i >= 3} for i in range(6)]
    out = run(
        llama, tmp_path, f"--prompt_data {write_lines(tmp_path / 'd.jsonl', rows)} --no_shuffle --max_steps 2 --l2 0.5"
    )
    assert_close(adapter(out), adapter(out, "global_step1_lora"), 0)
    assert_close(stored(out, "exp_avg"), stored(out, "exp_avg", "global_step1_lora"), 0)
    last = metrics(out)[-1]
    assert last["rollout/tied_groups"] == 1 and last["actor/grad_norm"] == 0 and last["sync/logprob_gap"] < 1e-4


def test_dropout_spares_the_scoring_passes_and_checkpointing_recomputes(llama, tmp_path):
    calls = []

    def count(module, inputs):
        calls.append(isinstance(module, LlamaMLP) and torch.is_grad_enabled())

    more = f"{ONE_GRADIENT} --use_kl_loss --lora_dropout 0.3"
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        kept = run(llama, tmp_path / "kept", more)
        once = sum(calls)
        again = run(llama, tmp_path / "again", f"{more} --gradient_checkpointing")
    assert sum(calls) == 3 * once > 0
    assert_close(stored(again, "exp_avg"), stored(kept, "exp_avg"))
    assert metrics(again)[0]["sync/logprob_gap"] < 1e-5 < metrics(again)[0]["actor/kl"]  # dropout was on in training


def test_dynamic_sampling_replaces_tied_groups_a_bounded_number_of_times(llama, tmp_path):
    rows = [{"question": f"q{i}", "tied": i not in (0, 4, 5)} for i in range(40)]
    data = write_lines(tmp_path / "d.jsonl", rows)
    out = run(llama, tmp_path, f"--prompt_data {data} --no_shuffle --dynamic_sampling --dynamic_sampling_tries 2")
    used = [[reply["prompt_index"] for reply in replies(out, step)[::4]] for step in (1, 2, 3)]
    assert used == [[0, 4, 5], [6, 7, 8], [15, 16, 17]]
