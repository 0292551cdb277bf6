"""Flags that have no effect in a run: for want of another flag, or on this device."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from lora_grpo.arithmetic import ARITHMETIC

_TRAINING = """rollout_batch_size n_samples_per_prompt dynamic_sampling dynamic_sampling_tries ignore_eos lora_dropout
    no_shuffle curriculum prompt_data_probs save_steps max_ckpt_num save_best load_checkpoint eval_steps
    sync_interval"""
OF_RL = """n_samples_per_prompt dynamic_sampling dynamic_sampling_tries ignore_eos train_batch_size max_epochs eps_clip
    eps_clip_high advantage_estimator loss_agg_mode policy_loss mask_truncated entropy_coef old_from_engine use_gspo
    use_kl_loss init_kl_coef kl_estimator sync_interval temperature curriculum"""
_BENCH_TOO = "teacher micro_train_tokens micro_train_batch_size"  # a teacher scores the held-out replies
_NOT_IN_CHAT = "rewards reward_pretrain judge_url judge_model judge_prompt environment agent"
_EVALUATION = "eval_data eval_split eval_n_samples max_eval_samples"
_ROWS = "encoding input_key label_key images_key prompt_template prompt_split eval_split eval_holdout skip_bad_rows"


def notices(opts: Any, asked: Collection[str]) -> list[str]:
    """A line for each thing that is missing, which names the flags among `asked` that need it."""
    lines, left = [], [name for name in asked if getattr(opts, name) is not False]
    for missing, is_missing, names in _needs(opts):
        idle = [name for name in left if is_missing and name in names.split()]
        if idle:
            verb = "has" if len(idle) == 1 else "have"
            lines.append(f"{', '.join('--' + name for name in idle)} {verb} no effect without {missing}.")
            left = [name for name in left if name not in idle]
    return lines


def on_device(opts: Any, on_gpu: bool, has_flash: bool, ranks: int) -> list[str]:
    """The same for the flags that only tune, once the dtype and the engine are settled."""
    own_sglang = opts.engine_type == "sglang" and not opts.engine_url
    idle = {
        "--flash_attn": opts.flash_attn and not (has_flash and opts.dtype != "fp32"),
        "--adam_offload": opts.adam_offload and not on_gpu,
        "--offload_activations": opts.offload_activations and not on_gpu,
        "--offload_base": opts.offload_base and not (on_gpu and own_sglang and ranks == 1),
        "--enable_engine_sleep": opts.enable_engine_sleep and not on_gpu,
        "--engine_mem_util": opts.engine_mem_util != type(opts).engine_mem_util and not (on_gpu and own_sglang),
        "--engine_tp_size": opts.engine_tp_size > 1 and not own_sglang,
    }
    flags = [flag for flag, unused in idle.items() if unused]
    return [f"No gain from {', '.join(flags)} with this device, dtype and engine."] if flags else []


def _needs(opts: Any) -> list[tuple[str, bool, str]]:
    """(What is needed, whether this run lacks it, the flags that need it). A flag is named under its first lack."""

    def of(*groups: str) -> str:
        names = [option.name for option in fields(opts) if option.metadata["group"] in groups]
        return " ".join(name for name in names if name not in _BENCH_TOO.split())

    training = opts.trains
    one_update = opts.max_epochs == 1 and opts.train_batch_size == opts.rollout_batch_size * opts.n_samples_per_prompt
    ratio_is_one = one_update and not opts.lora_dropout
    return [
        ("--mode train", not training, f"{of('update')} {_TRAINING}"),
        ("--mode train or bench", opts.mode == "chat", f"{_NOT_IN_CHAT} {_BENCH_TOO} {_EVALUATION}"),
        (
            "--mode train or bench",
            opts.mode == "export",
            f"{of('data', 'reward', 'episodes', 'sampling', 'engine')} {_BENCH_TOO} {_EVALUATION}",
        ),
        ("--mode train", opts.mode == "sft", OF_RL),
        ("--mode sft", opts.mode != "sft", "response_key"),
        ("--mode bench", opts.mode != "bench", "bench_latest"),
        ("--mode report", opts.mode != "report", "compare"),
        ("--use_kl_loss", not opts.use_kl_loss, "init_kl_coef kl_estimator"),
        ("--teacher", not opts.teacher, "teacher_coef"),
        ("--rewards", opts.teacher_alone, "advantage_estimator"),
        ("--tools, --environment or --agent", not (opts.tools or opts.code_makes_prompts), "max_turns"),
        ("--prompt_data", bool(opts.environment) and opts.prompt_data == ARITHMETIC and not opts.eval_data, _ROWS),
        ("brevity in --rewards", not opts.has_reward("brevity"), "brevity_chars"),
        ("judge in --rewards", not opts.has_reward("judge"), "judge_url judge_model judge_prompt"),
        ("--overlong_buffer", not opts.overlong_buffer, "overlong_buffer_len"),
        ("--dynamic_sampling", not opts.dynamic_sampling, "dynamic_sampling_tries"),
        ("--num_episodes above 1", opts.num_episodes == 1 and not opts.prompt_data_probs, "curriculum"),
        ("--use_wandb", not opts.use_wandb, "wandb_project wandb_run_name"),
        ("--eval_steps above 0", training and not opts.eval_steps, f"{_EVALUATION} save_best"),
        (
            "--policy_loss ppo, since cispo has only --eps_clip_high",
            opts.policy_loss == "cispo" and opts.eps_clip_high is not None,
            "eps_clip",
        ),
        (
            "--max_epochs above 1 or a smaller --train_batch_size: in a step's first update the ratio is 1",
            ratio_is_one,
            "eps_clip eps_clip_high old_from_engine",
        ),
    ]
