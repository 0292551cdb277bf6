"""Other trainers' names: LightRFT's flags that are accepted and ignored, and what to suggest for verl's and TRL's."""

from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Any

from lora_grpo.errors import RunError, notice

LIGHTRFT_SWITCHES = (
    "fsdp",
    "apply_chat_template",
    "rm_use_engine",
    "mixed_mm_data",
    "text_only",
    "print_replay_buffer_stats",
)
LIGHTRFT_VALUES = ("zero_stage", "micro_rollout_batch_size")

# Ours, and the names that do the same job elsewhere. Of verl's dotted names, the end is enough.
_SAME_JOB = {
    "--pretrain": "model model_name model_path model_name_or_path model.path",
    "--dtype": "torch_dtype rollout.dtype",
    "--gradient_checkpointing": "enable_gradient_checkpointing",
    "--seed": "data.seed",
    "--lora_rank": "lora_r rank model.lora_rank",
    "--lora_alpha": "model.lora_alpha",
    "--target_modules": "lora_target_modules model.target_modules",
    "--pretrained_lora_path": "lora_adapter_path",
    "--prompt_data": "dataset dataset_name data data_path train_data train_dataset train_files",
    "--prompt_data NAME:CONFIG": "dataset_config",
    "--prompt_split": "dataset_train_split",
    "--eval_data": "eval_dataset val_files",
    "--eval_split": "dataset_test_split",
    "--input_key": "prompt_key",
    "--images_key": "image_key",
    "--prompt_max_len": "max_prompt_length max_prompt_len prompt_max_length",
    "--chat_template_kwargs": "apply_chat_template_kwargs",
    "--chat_template": "chat_template_path custom_chat_template",
    "--rewards": "reward_funcs reward_fn",
    "--rewards NAME=WEIGHT": "reward_weights",
    "--rewards FILE.py:FUNCTION": "custom_reward_function custom_reward_function.path custom_reward_function.name",
    "--reward_pretrain": "reward_model_name_or_path reward_model_path",
    "--response_key": "output_key",
    "--environment": "environment_factory",
    "--max_turns": "max_tool_calling_iterations max_assistant_turns",
    "--rollout_batch_size": "data.train_batch_size",
    "--rollout_batch_size, which counts prompts and not replies": "generation_batch_size",
    "--n_samples_per_prompt": "num_generations rollout.n group_size",
    "--generate_max_len": "max_completion_length max_response_length max_new_tokens max_tokens generate_max_length",
    "--temperature": "rollout.temperature",
    "--top_p": "rollout.top_p",
    "--dynamic_sampling": "filter_groups.enable",
    "--max_steps": "total_training_steps num_steps steps",
    "--num_episodes": "num_train_epochs total_epochs num_epochs epochs",
    "--train_batch_size, which counts replies and not prompts": "ppo_mini_batch_size",
    "--train_batch_size, the replies of one update": "gradient_accumulation_steps",
    "--micro_train_batch_size": "per_device_train_batch_size ppo_micro_batch_size_per_gpu",
    "--micro_train_tokens": "ppo_max_token_len_per_gpu",
    "--max_epochs": "num_iterations ppo_epochs",
    "--actor_learning_rate": "learning_rate lr",
    "--lr_warmup_ratio": "warmup_ratio lr_warmup_steps_ratio",
    "--lr_warmup_ratio, a share of the steps": "warmup_steps lr_warmup_steps",
    "--lr_scheduler": "lr_scheduler_type warmup_style",
    "--l2": "weight_decay",
    "--max_norm": "max_grad_norm grad_clip",
    "--eps_clip": "epsilon clip_ratio clip_ratio_low",
    "--eps_clip_high": "epsilon_high clip_ratio_high",
    "--advantage_estimator": "adv_estimator scale_rewards norm_adv_by_std_in_grpo",
    "--loss_agg_mode": "actor.loss_agg_mode",
    "--loss_agg_mode or --policy_loss": "loss_type",
    "--policy_loss or --use_gspo": "policy_loss.loss_mode",
    "--use_gspo": "importance_sampling_level",
    "--mask_truncated": "mask_truncated_completions",
    "--entropy_coef": "entropy_coeff",
    "--use_kl_loss": "actor.use_kl_loss",
    "--use_kl_loss --init_kl_coef": "beta kl_loss_coef",
    "--kl_estimator": "kl_loss_type",
    "--engine_type": "use_vllm rollout.name",
    "--engine_tp_size": "rollout.tensor_model_parallel_size vllm_tensor_parallel_size",
    "--engine_mem_util": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "--enable_engine_sleep": "free_cache_engine vllm_enable_sleep_mode",
    "--adam_offload": "optimizer_offload",
    "--save_path": "output_dir default_local_dir",
    "--save_steps": "save_freq",
    "--max_ckpt_num": "save_total_limit max_actor_ckpt_to_keep",
    "--load_checkpoint": "resume resume_from_checkpoint resume_mode",
    "--save_trajectories": "log_completions rollout_data_dir",
    "--eval_steps": "test_freq",
    "--eval_n_samples": "num_generations_eval val_kwargs.n",
    "--use_wandb": "report_to trainer.logger",
    "--wandb_project": "project_name",
    "--wandb_run_name": "run_name experiment_name",
    "torchrun's --nproc-per-node, before the script's name": "n_gpus_per_node num_processes nproc_per_node",
}
_SUGGESTIONS = {theirs: ours for ours, names in _SAME_JOB.items() for theirs in names.split()}
_OTHER_MODELS = {"critic", "reward_model", "ref"}  # parts of a dotted name whose settings are not the policy's
_MISSPELT = 0.8  # likeness of two words; use_grpo and use_gspo, at 0.75, are different things


def without_lightrfts(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the flags that are not needed here, and refuse values of theirs that we would not honour."""
    if str(stage := flags.get("zero_stage", 3)) != "3":
        raise RunError(f"--zero_stage {stage} is not supported: FSDP2 always shards as stage 3 does")
    ignored = [name for name in (*LIGHTRFT_SWITCHES, *LIGHTRFT_VALUES) if name in flags]
    if str(flags.get("reward_pretrain")).strip() == "{}":  # its way to name no reward model
        ignored.append("reward_pretrain")
    if ignored:
        notice(f"Not needed here, so ignored: {' '.join('--' + name for name in ignored)}")
    return {name: value for name, value in flags.items() if name not in ignored}


def unknown(words: Collection[str], ours: Collection[str], place: str = "") -> RunError:
    """The error for names that are not ours, a line for each."""
    lines = []
    for word in words:
        suggestion = _suggestion(word.lstrip("+-").replace("-", "_").lower(), ours)
        lines.append(
            f"unknown argument {word}{place}; " + (f"did you mean {suggestion}?" if suggestion else "see --help")
        )
    return RunError("\n".join(lines))


def _suggestion(name: str, ours: Collection[str]) -> str:
    parts = name.split(".")
    if _OTHER_MODELS & set(parts[:-1]):
        return ""
    for start in range(len(parts)):
        if found := _SUGGESTIONS.get(".".join(parts[start:])):
            return found
    return next((f"--{flag}" for flag in ours if _is_misspelt(name, flag)), "")


def _is_misspelt(name: str, flag: str) -> bool:
    """A slip within one word. A whole word that differs makes another thing, as in top_k or min_pixels."""
    if name.replace("_", "") == flag.replace("_", ""):
        return True
    words, wanted = name.split("_"), flag.split("_")
    if len(words) != len(wanted):
        return False
    differing = [(word, right) for word, right in zip(words, wanted, strict=True) if word != right]
    if len(differing) != 1:
        return False
    word, right = differing[0]
    return sorted(word) == sorted(right) or SequenceMatcher(None, word, right).ratio() >= _MISSPELT
