"""Each objective's gradient against its formula, written plainly over transformers and PEFT."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from gpu_checks import tiny
from jobs import needed, reads
from support import (
    ONE_GRADIENT,
    REWARD,
    assert_close,
    at_start,
    flags,
    metrics,
    on_two_ranks,
    plain_distributions,
    plain_logprobs,
    plain_model,
    replies,
    run,
    stored,
    write_lines,
)
from test_vision import picture_task, processor_output

import train_colocate
from lora_grpo import adapters
from lora_grpo.errors import RunError
from options import Options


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


def saved_adapter(model, folder, **config):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=6, lora_alpha=5, init_lora_weights=False, **config)
    peft.get_peft_model(plain_model(model), config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def cases(tmp_path_factory, model, llama):
    """name: (the policy, its flags, the teacher's folders)"""
    folder = tmp_path_factory.mktemp("teachers")
    tied = write_lines(folder / "tied.jsonl", [{"question": f"q{i}", "tied": True} for i in range(3)])
    larger = tiny.save(transformers.Qwen3Config(**tiny.TEXT | dict(vocab_size=320, hidden_size=96)), folder / "larger")
    adapter = saved_adapter(llama, folder / "adapter", target_modules=["q_proj", "down_proj"], use_rslora=True)
    of_experts = saved_adapter(
        model("gpt_oss"), folder / "experts", target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    return {
        "rloo": (llama, "--advantage_estimator rloo", None),
        "reinforce": (llama, "--advantage_estimator reinforce_baseline", None),
        "dr_grpo": (llama, "--advantage_estimator group_mean --loss_agg_mode seq-mean-token-sum-norm", None),
        "masked": (llama, "--mask_truncated", None),
        "entropy": (llama, f"--entropy_coef 0.5 --prompt_data {tied}", None),
        "entropy_capped": (model("gemma2"), "--entropy_coef 2", None),
        "entropy_plain": (model("lfm2"), "--entropy_coef 0.5", None),
        "teacher": (llama, f"--teacher {larger} --teacher_coef 0.3", [larger]),
        "teacher_plain": (llama, f"--teacher {model('lfm2')} --prompt_data {tied}", [model("lfm2")]),
        "teacher_adapter": (llama, f"--teacher {adapter} --target_modules q_proj v_proj", [llama, adapter]),
        "teacher_experts": (model("gpt_oss"), f"--teacher {of_experts}", [model("gpt_oss"), of_experts]),
    }


NAMES = "rloo reinforce dr_grpo masked entropy entropy_capped entropy_plain"
NAMES += " teacher teacher_plain teacher_adapter teacher_experts"


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory, cases):
    out = tmp_path_factory.mktemp("two")
    small = f"{ONE_GRADIENT} --micro_train_batch_size 3"
    jobs = {name: flags(model, out / name, f"{small} {more}") for name, (model, more, _) in cases.items()}
    on_two_ranks(out, needed(request, jobs))
    return out


@pytest.mark.parametrize("name", NAMES.split())
def test_one_rank_gives_the_formulas_gradient(cases, name, tmp_path):
    model, more, teacher = cases[name]
    assert_formula(model, run(model, tmp_path, f"{ONE_GRADIENT} {more}"), teacher and plain_model(*teacher))


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.slow
@reads("{name}")
def test_two_ranks_and_small_passes_give_the_formulas_gradient(cases, name, two_ranks):
    model, _, teacher = cases[name]
    assert_formula(model, two_ranks / name, teacher and plain_model(*teacher))


def test_a_teacher_sees_the_images_through_its_own_tower(model, tmp_path):
    teacher, student = tiny.build("qwen2_5_vl", tmp_path / "teacher", seed=1), model("qwen2_5_vl")
    out = run(student, tmp_path, f"{ONE_GRADIENT} --teacher {teacher} --prompt_data {picture_task(tmp_path)}")
    assert_formula(student, out, plain_model(teacher), processor_output(student, tmp_path))


def test_a_teacher_alone_needs_no_answers_and_one_reply_a_prompt(cases, llama, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [{"question": f"q{i}"} for i in range(3)])
    adapter = cases["teacher_adapter"][2][1]
    given = flags(llama, tmp_path, f"{ONE_GRADIENT} --prompt_data {data} --teacher {adapter} --n_samples_per_prompt 1")
    train_colocate.main(Options.parse([word for word in given if word not in ("--rewards", REWARD)]))
    assert_formula(llama, tmp_path, plain_model(llama, adapter))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_teachers_own_end_tokens_count_for_the_policys(llama, family, tmp_path):
    teacher, theirs = tiny.build(family, tmp_path / "teacher", seed=1), list(range(100, 140))
    transformers.GenerationConfig(eos_token_id=theirs).save_pretrained(teacher)
    out = run(llama, tmp_path / "run", f"{ONE_GRADIENT} --teacher {teacher}")
    kl, plain, ids = [], plain_model(teacher), set()
    for reply in replies(out, 1):
        ids |= set(reply["response_ids"])
        whole = plain_distributions(plain, reply, 0.7).detach()
        for token, logp, of_teacher in zip(reply["response_ids"], reply["logprobs"], whole, strict=True):
            counted = [token, *theirs] if token in tiny.STOP_IDS else tiny.STOP_IDS if token in theirs else [token]
            kl.append(logp - of_teacher[counted].exp().sum().log())
    assert ids & set(theirs) and ids & set(tiny.STOP_IDS)
    assert metrics(out)[-1]["actor/teacher_kl"] == pytest.approx(torch.stack(kl).mean().item(), abs=1e-4)


def test_a_teacher_with_another_tokenizer_is_refused(llama, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    file = json.loads((other / "tokenizer.json").read_text())
    vocab = file["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(RunError, match="another tokenizer.*differ in 2 tokens"):
        run(llama, tmp_path / "run", f"--teacher {other}")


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
