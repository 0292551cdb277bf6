"""Real FSDP2 ranks over gloo. One torchrun trains every job; each test reads some of the results."""

import shutil
from functools import partial

import pytest
import transformers
from formulas import assert_formula
from gpu_checks import oracle, plain, tiny
from jobs import needed, reads
from support import (
    ONE_GRADIENT,
    adapter,
    assert_close,
    assert_plain_gradient,
    assert_sampled_by_checkpoints,
    flags,
    metrics,
    on_two_ranks,
    replies,
    run,
    stored,
    write_lines,
)
from test_models import long_beginnings
from test_sft import CHATS, assert_plain_nll
from test_vision import picture_task, processor_output

pytestmark = pytest.mark.slow

INITS = ["False", "orthogonal", "OLoRA", "pissa_niter_3", "eva", "corda", "loftq"]
RESUMED_INITS = ["False", "pissa_niter_3", "corda", "loftq"]  # a resume needs their start; three rewrite the base
FAMILIES = ["sliding", "lfm2", "qwen3_moe", "gpt_oss", "qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4"]
DEEPSEEK = dict(num_key_value_heads=4, first_k_dense_replace=1, n_routed_experts=4, num_experts_per_tok=2, n_group=1)
DEEPSEEK |= dict(topk_group=1, moe_intermediate_size=32, kv_lora_rank=16, q_lora_rank=16)
DEEPSEEK |= dict(qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16)
SAME_RUN = "--use_kl_loss --train_batch_size 6 --eval_steps 2 --max_eval_samples 5 --eval_n_samples 4"


@pytest.fixture(scope="module")
def out(request, tmp_path_factory, model, llama):
    out = tmp_path_factory.mktemp("two")
    five = write_lines(out / "five.jsonl", [{"question": "q" * (i + 1), "tied": i == 2} for i in range(5)])
    one = write_lines(out / "one.jsonl", [{"question": f"q{i}", "tied": i > 0} for i in range(3)])
    more = {
        "same": SAME_RUN,
        "little_memory": SAME_RUN,
        "begun": f"{SAME_RUN} --max_steps 2",
        "five": f"{ONE_GRADIENT} --prompt_data {five} --rollout_batch_size 5 --micro_train_batch_size 3",
        "one": f"{ONE_GRADIENT} --prompt_data {one} --use_gspo --gradient_checkpointing",
        "objective": f"{ONE_GRADIENT} --advantage_estimator reinforce_baseline --mask_truncated --entropy_coef 0.5 "
        "--micro_train_batch_size 3",
        "bf16": "--bf16 --use_kl_loss --gradient_checkpointing --adam_offload --sync_method merged",
        "sft": f"{ONE_GRADIENT} --mode sft --prompt_data {write_lines(out / 'chats.jsonl', CHATS)} --eval_steps 1 "
        f"--eval_data {out / 'chats.jsonl'}",
        "thin": "--lora_rank 1",
        "adapter": "--sync_method adapter --enable_engine_sleep",
        "one_copy": f"{ONE_GRADIENT} --sync_method adapter",
        "nf4": f"{ONE_GRADIENT} --load_in_4bit",
        "nf4_sharded": f"{ONE_GRADIENT} --load_in_4bit --enable_engine_sleep --offload_activations",
        "fp16": f"{ONE_GRADIENT} --dtype fp16 --actor_learning_rate 0 --prompt_data {five}",
        "checkpoint": "--sync_method checkpoint",
        "ahead": "--max_staleness 2 --max_steps 6",
    }
    jobs = {name: flags(llama, out / name, extra) for name, extra in more.items()}
    for family in FAMILIES:
        data = picture_task(out) if family in tiny.VISION_FAMILIES else long_beginnings(out)
        jobs[family] = flags(model(family), out / family, f"{ONE_GRADIENT} --prompt_data {data}")
    for family in ("qwen3_5_moe", "gemma4"):  # the second rank has only a filler, of one token
        jobs[f"{family} idle"] = flags(model(family), out / f"{family}_idle", more["one"])
    config = transformers.DeepseekV3Config(**tiny.TEXT | DEEPSEEK)  # its router's bias is a buffer that stays in fp32
    jobs["buffers"] = flags(tiny.save(config, out / "deepseek"), out / "buffers", "--bf16 --max_steps 1")
    for init in INITS:
        more = f"--init_lora_weights {init} --use_kl_loss --max_steps 2"
        jobs[init] = flags(llama, out / init, more)
        jobs[f"{init} begun"] = flags(llama, out / f"{init}_resumed", f"{more} --max_steps 1")
        jobs[f"{init} resumed"] = flags(llama, out / f"{init}_resumed", f"{more} --load_checkpoint")
    on_two_ranks(out, needed(request, jobs))
    return out


@reads("sft")
def test_a_warm_up_has_plain_pefts_gradient(out, llama):
    assert_plain_nll(llama, out / "sft")


@reads("same")
def test_one_rank_and_two_give_the_same_run(out, llama, tmp_path):
    alone = run(llama, tmp_path, SAME_RUN)
    assert [r["response_ids"] for r in replies(alone, 3)] == [r["response_ids"] for r in replies(out / "same", 3)]
    assert_close(adapter(out / "same"), adapter(alone))
    for one, two in zip(metrics(alone), metrics(out / "same"), strict=True):
        tags = [tag for tag in one if not tag.startswith(("time/", "perf/"))]
        assert [two[tag] for tag in tags] == pytest.approx([one[tag] for tag in tags], rel=1e-3, abs=1e-5)


@reads("same", "little_memory")
def test_a_base_that_is_kept_whole_changes_no_bit(out):
    assert_close(adapter(out / "same"), adapter(out / "little_memory"), 0)


@reads("same", "begun")
def test_two_ranks_resume_on_one(out, llama, tmp_path):
    resumed = run(llama, shutil.copytree(out / "begun", tmp_path / "run"), f"{SAME_RUN} --load_checkpoint")
    assert_close(adapter(resumed), adapter(out / "same"))


@reads("five", "one", "qwen3_5_moe idle", "gemma4 idle")
def test_uneven_work_gives_the_plain_gradient(out, llama, model):
    assert_plain_gradient(llama, out / "five")
    assert_plain_gradient(llama, out / "one", per_reply=True)  # the second rank has nothing to do
    for family in ("qwen3_5_moe", "gemma4"):  # and so most of its experts get no token
        assert_plain_gradient(model(family), out / f"{family}_idle", per_reply=True)


@reads("objective")
def test_what_is_averaged_over_a_whole_step_gives_the_formulas_gradient(out, llama):
    assert_formula(llama, out / "objective")


@pytest.mark.parametrize("family", FAMILIES)
@reads("{family}")
def test_each_family_gives_the_plain_gradient(out, model, family):
    pixels = processor_output(model(family), out) if family in tiny.VISION_FAMILIES else lambda reply: None
    assert_plain_gradient(model(family), out / family, pixels)


@reads("one_copy", "nf4", "nf4_sharded")
def test_a_base_that_is_whole_or_in_four_bits_gives_the_plain_gradient(out, llama, monkeypatch):
    assert_plain_gradient(llama, out / "one_copy")
    monkeypatch.setattr("support.plain_model", partial(plain.model, four_bits=True))
    for name in ("nf4", "nf4_sharded"):
        assert_plain_gradient(llama, out / name)


@reads("fp16")
def test_fp16_takes_its_loss_scale_out_of_the_gradient(out):
    assert oracle.gradient(oracle.Run(out / "fp16"))


@reads("bf16")
def test_bf16_with_tied_embeddings_trains_an_fp32_adapter(out, llama):
    for name, tensor in adapter(out / "bf16").items():
        assert tensor.dtype.itemsize == 4 and tensor.any(), name
    assert all(0.5 < row["sync/kept"] < 1.1 and 0 < row["sync/logprob_gap"] < 0.05 for row in metrics(out / "bf16"))


@pytest.mark.parametrize("name", ["same", "thin", "adapter", "checkpoint", "ahead"])
@reads("{name}")
def test_saved_adapters_give_the_engines_log_probs(out, llama, name):
    assert_sampled_by_checkpoints(llama, out / name)


@reads("buffers")
def test_a_buffer_that_loading_keeps_in_fp32_reaches_the_other_rank(out):
    assert metrics(out / "buffers")[0]["sync/logprob_gap"] < 0.05


@reads("ahead")
def test_staleness_is_bounded(out):
    assert [row["rollout/staleness"] for row in metrics(out / "ahead")] == [0, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("init", INITS)
@reads("{init}")
def test_each_initialisation_is_its_own_reference_and_saves_an_adapter_for_the_plain_base(out, llama, init):
    assert_sampled_by_checkpoints(llama, out / init)
    assert_close(adapter(out / init), adapter(out / init, "global_step2_lora"), 0)
    kl = [row["actor/kl"] for row in metrics(out / init)]
    assert kl[0] < 1e-9 < kl[1]


@pytest.mark.parametrize("init", RESUMED_INITS)
@reads("{init}", "{init} begun", "{init} resumed")
def test_a_resume_changes_no_bit_whatever_the_initialisation(out, init):
    whole, resumed = out / init, out / f"{init}_resumed"
    assert_close(adapter(resumed), adapter(whole), 0)
    assert_close(stored(resumed, "exp_avg_sq"), stored(whole, "exp_avg_sq"), 0)
    assert [row["actor/kl"] for row in metrics(resumed)] == [row["actor/kl"] for row in metrics(whole)]
