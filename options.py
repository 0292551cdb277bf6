"""The options of a run. A field here is a flag, with its default, its help and its limits.

`Options.given` is the command line in Python. It adds the defaults that follow from other flags, and the
options of a file or of a saved run; `Options(...)` takes its values as they are. An option of type `Any`
takes text, or from Python the functions, the class or the rows themselves.
"""

import math
import operator
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from lora_grpo.arithmetic import ARITHMETIC, ARITHMETIC_DEFAULTS, ARITHMETIC_STEPS
from lora_grpo.cli import config as config_file
from lora_grpo.cli import idle, inherit, parser, peers, values
from lora_grpo.errors import RunError, notice

CPU_PASS, GPU_PASS = 768, 4096  # tokens

_LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def _flag(group: str, default: Any, help: str, **limits: float) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "limits": limits})


_model, _lora, _data, _reward, _episodes, _sampling, _update, _engine, _output, _mode = (
    partial(_flag, group)
    for group in ("model", "LoRA", "data", "reward", "episodes", "sampling", "update", "engine", "output", "mode")
)


@dataclass(kw_only=True)
class Options:
    """Train a LoRA adapter with GRPO. With no flags: SmolLM2-135M on a built-in arithmetic task."""

    pretrain: str = _model("HuggingFaceTB/SmolLM2-135M-Instruct", "the base model: a Hub name or a folder")
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = _model(
        "auto", "auto is bf16 where the hardware has it, else fp16 on a GPU if the model bears it, else fp32"
    )
    load_in_4bit: bool = _model(False, "hold the base's linear layers in NF4, as QLoRA does")
    gradient_checkpointing: bool = _model(False, "recompute each layer in the backward pass: less memory, more time")
    offload_activations: bool = _model(False, "the same, with each layer's input kept in host memory")
    flash_attn: bool = _model(False, "changes nothing: FlashAttention is always used where the GPU and dtype allow")
    adam_offload: bool = _model(False, "keep optimizer state off the GPU while the engine samples")
    seed: int = _model(42, "seeds the adapter, the data order and every reply", at_least=0, below=2**32)

    lora_rank: int = _lora(64, "rank of the adapter, unless --pretrained_lora_path brings its own", at_least=1)
    lora_alpha: float | None = _lora(None, "the adapter is scaled by alpha / rank (default: twice the rank)", above=0)
    lora_dropout: float = _lora(0.0, "dropout on the adapter's input", at_least=0, below=1)
    target_modules: tuple[str, ...] = _lora(
        ("all-linear",), "suffixes (q_proj) or wildcards (model.layers.{*}.mlp.up_proj), by spaces or commas"
    )
    init_lora_weights: str = _lora(
        "true", "true, false, gaussian, orthogonal, olora, pissa, pissa_niter_N, eva, corda or loftq"
    )
    pretrained_lora_path: str = _lora(
        "", "start from this PEFT folder, Hub name or weights file; ours bring their base"
    )
    freeze_prefix: bool = _lora(False, "keep the vision tower frozen, which it always is")

    prompt_data: Any = _data(
        ARITHMETIC,
        "the training data: a CSV, JSONL or Parquet file, a folder, or a Hub NAME[:CONFIG]; several by commas",
    )
    prompt_split: str = _data("train", "split to train on")
    eval_data: tuple[Any, ...] = _data((), "evaluation sets (default: the prompt data)")
    eval_split: str = _data("test", "split to evaluate on")
    encoding: str = _data("", "of the data's text files, such as cp1252 (default: UTF-8, UTF-16 or UTF-32)")
    input_key: str = _data("", "column of the prompt; dots reach nested fields (default: found by name)")
    label_key: str = _data("", "column of the gold answer (default: found by name)")
    response_key: str = _data("", "column of the reply that --mode sft learns (default: found by name)")
    images_key: str = _data("", "column of the images (default: found by name)")
    system_prompt: str = _data("", "system message of every prompt, in place of the data's own")
    system_prompt_file: str = _data("", "the same, from a text file")
    prompt_template: str = _data("", "the user's message, with columns as {name}")
    chat_template: str = _data("", "a Jinja file in place of the model's template; none leaves the text as it is")
    chat_template_kwargs: str = _data("", 'JSON for the template, such as {"enable_thinking": false}')
    reply_prefix: str = _data("", "text that every reply goes on from")
    prompt_data_probs: str = _data("", "how often each source of --prompt_data A,B is drawn, as 0.7,0.3")
    eval_holdout: float | None = _data(
        None, "evaluate on this many rows of each source, or this share, and never train on them", above=0
    )
    skip_bad_rows: bool = _data(False, "list the rows that cannot be read, and go on without them")
    max_samples: int | None = _data(None, "train on the first N rows only", at_least=1)
    max_eval_samples: int | None = _data(None, "evaluate on the first N rows of each set only", at_least=1)
    prompt_max_len: int = _data(2048, "drop prompts of more tokens than this, images included", at_least=1)
    limit_mm_image_per_prompt: int | None = _data(None, "drop prompts with more images than this", at_least=0)
    max_pixels: int | None = _data(None, "the model sees at most this many pixels of an image", at_least=4096)
    no_shuffle: bool = _data(False, "take the prompts in the order of the file")
    curriculum: bool = _data(False, "favour the prompts whose past rewards promise a group that is not tied")

    rewards: tuple[Any, ...] = _reward(
        (),
        "NAME[=WEIGHT] ... of accuracy, format, brevity, judge, FILE.py:NAME or MODULE:NAME (default: accuracy)",
    )
    reward_pretrain: str = _reward("", "a sequence classifier with one label, whose logit is the reward named model")
    judge_url: str = _reward("", "the judge's OpenAI-compatible address, as http://host/v1; key from $JUDGE_API_KEY")
    judge_model: str = _reward("", "the model that judges (default: the only one there)")
    judge_prompt: str = _reward("", "the judge's rubric, as text or a file")
    reward_workers: int = _reward(32, "calls of rewards at once, each in a thread", at_least=1)
    reward_timeout: float = _reward(600.0, "most seconds for a call of a reward, tool, environment or agent", above=0)
    brevity_chars: int = _reward(200, "brevity is 1 up to this many characters", at_least=0)
    overlong_buffer: bool = _reward(False, "DAPO's penalty, from 0 to -1 over the last tokens that a reply may use")
    overlong_buffer_len: int | None = _reward(None, "how many tokens that is (default: a fifth)", at_least=1)

    tools: tuple[Any, ...] = _episodes((), "FILE.py:FUNCTION or MODULE:FUNCTION ..., which the model may call")
    environment: Any = _episodes("", "FILE.py:NAME or MODULE:NAME of a class like Gymnasium's or TRL's, or a factory")
    agent: Any = _episodes("", "FILE.py:FUNCTION or MODULE:FUNCTION, which plays through our OpenAI endpoint")
    max_turns: int = _episodes(8, "most turns of the model in an episode", at_least=1)

    rollout_batch_size: int = _sampling(8, "prompts per step, all ranks together", at_least=1)
    n_samples_per_prompt: int = _sampling(8, "replies per prompt: the group that GRPO compares", at_least=1)
    generate_max_len: int = _sampling(512, "most tokens per reply; 20 for the built-in task", at_least=1)
    temperature: float = _sampling(1.0, "sampling temperature; log-probs use it too", above=0)
    top_p: float = _sampling(1.0, "nucleus sampling; the bias below 1 is not corrected", above=0, at_most=1)
    stop: tuple[str, ...] = _sampling((), "a turn also ends with the token that completes one of these texts")
    ignore_eos: bool = _sampling(False, "sample every training reply to full length, for benchmarks")
    dynamic_sampling: bool = _sampling(False, "replace groups whose rewards are tied, as DAPO does")
    dynamic_sampling_tries: int = _sampling(3, "most rounds of replacement per step", at_least=1)

    max_steps: int | None = _update(None, "stop after this many steps; 20 for the built-in task", at_least=1)
    num_episodes: int | None = _update(
        None, "counts epochs over the data, not episodes (default: 1, unless --max_steps)", at_least=1
    )
    train_batch_size: int | None = _update(None, "replies per optimizer update (default: all of a step)", at_least=1)
    micro_train_batch_size: int | None = _update(None, "most replies per forward pass", at_least=1)
    micro_train_tokens: int | None = _update(
        None,
        f"most tokens per pass (default: {CPU_PASS} on a CPU, {GPU_PASS} on a GPU, or twice the prompt)",
        at_least=1,
    )
    max_epochs: int = _update(1, "not epochs over the data: how often a step's replies are trained on", at_least=1)
    actor_learning_rate: float = _update(1e-5, "AdamW's learning rate; 1e-4 for the built-in task", at_least=0)
    lr_warmup_ratio: float = _update(0.0, "share of the steps over which the rate rises", at_least=0, at_most=1)
    lr_scheduler: Literal["constant", "cosine"] = _update(
        "constant", "the learning rate's schedule after --lr_warmup_ratio"
    )
    l2: float = _update(0.0, "AdamW's weight decay", at_least=0)
    max_norm: float = _update(1.0, "clip the gradient to this norm", above=0)
    eps_clip: float = _update(0.2, "PPO clips the ratio to 1 - this, and by default to 1 + this", above=0, below=1)
    eps_clip_high: float | None = _update(
        None, "the upper clip, as in DAPO, and cispo's only one (default: --eps_clip)", above=0
    )
    advantage_estimator: Literal["group_norm", "group_mean", "rloo", "reinforce_baseline"] = _update(
        "group_norm", "GRPO's, Dr. GRPO's, leave-one-out, or REINFORCE++'s with a baseline"
    )
    loss_agg_mode: Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"] = _update(
        "token-mean", "divide by the update's tokens, each reply's (--use_gspo's default) or --generate_max_len"
    )
    policy_loss: Literal["ppo", "cispo"] = _update("ppo", "cispo clips a token's weight and keeps its gradient")
    mask_truncated: bool = _update(False, "leave replies that were cut off out of the loss, as DAPO does")
    entropy_coef: float = _update(0.0, "weight of a bonus for each token's entropy", at_least=0)
    teacher: str = _update("", "distil from this model, or this PEFT adapter on the run's own base")
    teacher_coef: float = _update(1.0, "weight of the teacher's term in each token's advantage", above=0)
    old_from_engine: bool = _update(False, "take the old log-probs from the engine, which saves a pass")
    use_gspo: bool = _update(False, "clip one ratio per reply, as in GSPO")
    use_kl_loss: bool = _update(False, "add a KL penalty towards the policy of step 0")
    init_kl_coef: float = _update(0.01, "weight of that penalty", at_least=0)
    kl_estimator: Literal["k2", "k3"] = _update("k3", "estimator of that penalty")

    engine_type: Literal["auto", "builtin", "sglang"] = _engine(
        "auto", "auto is SGLang on CUDA if it can serve and fits, but not in 4 bits"
    )
    engine_tp_size: int = _engine(1, "ranks that share one SGLang server", at_least=1)
    engine_mem_util: float = _engine(0.4, "share of free GPU memory for SGLang", above=0, below=1)
    enable_engine_sleep: bool = _engine(False, "the engine gives its memory back while the trainer works")
    offload_base: bool = _engine(False, "the same, and the trainer's base leaves the GPU while SGLang samples")
    engine_url: tuple[str, ...] = _engine((), "SGLang servers that you run; key from $SGLANG_ADMIN_API_KEY")
    sync_method: Literal["auto", "merged", "adapter", "checkpoint"] = _engine(
        "auto", "auto is adapter, but merged for a small model in fp32 or where SGLang needs it"
    )
    sync_interval: int = _engine(1, "sync every N steps", at_least=1)
    max_staleness: int = _engine(0, "sample up to this many steps ahead of training", at_least=0)

    save_path: str = _output("", "folder of the run (default: a new one under runs/)")
    ckpt_path: str = _output("", "folder of the periodic checkpoints (default: --save_path)")
    save_steps: int = _output(20, "checkpoint every N steps; 0 leaves only final_ckpt", at_least=0)
    max_ckpt_num: int = _output(3, "periodic checkpoints kept", at_least=1)
    save_best: bool = _output(False, "keep the adapter with the best held-out reward in best_ckpt")
    load_checkpoint: bool = _output(False, "continue from the newest checkpoint, if any, with the run's options")
    save_trajectories: bool = _output(False, "write every reply to trajectories/step<N>.jsonl")
    eval_steps: int = _output(50, "evaluate at the start, every N steps and at the end; 0 never does", at_least=0)
    eval_n_samples: int = _output(1, "replies per held-out problem: one is greedy, several are sampled", at_least=1)
    use_wandb: bool | str = _output(False, "log to Weights & Biases too; offline, or an API key, may follow")
    wandb_project: str = _output("lora-grpo", "W&B project")
    wandb_run_name: str = _output("", "W&B run name")

    mode: Literal["train", "sft", "bench", "chat", "export", "report"] = _mode(
        "train",
        "sft learns the data's own replies; bench scores a run; chat talks to it; export merges its adapter; report "
        "writes a page on what it learned",
    )
    checkpoint: str = _mode("", "best, a step or a folder: what bench, chat and export load")
    bench_latest: bool = _mode(False, "bench scores the newest checkpoint alone")
    compare: tuple[str, ...] = _mode((), "folders of other runs, which the report sets beside this one")

    @classmethod
    def parse(cls, argv: Sequence[str] | None = None) -> Self:
        """The options of a command line; by default, of this process's."""
        return cls.given(**parser.flags(fields(cls), cls.__doc__, argv))

    @classmethod
    def given(cls, config: str | Path = "", **flags: Any) -> Self:
        """What the command line makes of the same flags: `Options.given(lora_rank=16, rewards=["accuracy"])`."""
        asked, saved = cls._checked(flags), config_file.read(Path(config)) if config else {}
        if not inherit.is_from_a_run(saved):
            asked, saved = inherit.overridden(cls._checked(saved, f" in {config}"), asked), {}
        mode, defaults = asked.get("mode", "train"), {option.name: option.default for option in fields(cls)}
        if mode == "report":  # it reads the run's options itself
            saved = {}
        elif mode not in inherit.TRAINING or (asked.get("load_checkpoint") and not saved):
            saved = inherit.inherited(saved or inherit.of_run(asked), mode)
        saved = cls._checked({name: value for name, value in saved.items() if name in defaults})  # a fork had more
        chosen = inherit.overridden(inherit.unresolved(saved, _derived(defaults | saved), asked), asked)
        if mode != "export":
            inherit.require_objects(chosen)
        if (start := chosen.get("pretrained_lora_path")) and start != saved.get("pretrained_lora_path"):
            from lora_grpo.model import adapter_files  # only now, since it imports torch

            chosen = inherit.with_needs_of(start, cls._checked(adapter_files.flags_of(start)), chosen)
        chosen = _of_built_in_task(defaults | chosen) | chosen
        opts = cls(**{"loss_agg_mode": _derived(defaults | chosen)["loss_agg_mode"]} | chosen)
        for line in idle.notices(opts, asked):
            notice(line)
        return opts

    def saved(self) -> dict[str, Any]:
        """As a run's files hold them."""
        return {option.name: values.saved(getattr(self, option.name), option.type) for option in fields(self)}

    @classmethod
    def _checked(cls, flags: Mapping[str, Any], place: str = "") -> dict[str, Any]:
        """The flags under known names, each as its option's type. None asks for an option's default."""
        options, flags = {option.name: option for option in fields(cls)}, peers.without_lightrfts(flags)
        if "bf16" in flags:
            flags.setdefault("dtype", "bf16" if values.switch("bf16", flags["bf16"]) else "fp32")
            del flags["bf16"]
        if unknown := [name for name in flags if name not in options]:
            raise peers.unknown(unknown, options, place)
        return {
            name: options[name].default if value is None else values.convert(name, options[name].type, value)
            for name, value in flags.items()
        }

    @property
    def trains(self) -> bool:
        return self.mode in inherit.TRAINING

    @property
    def samples(self) -> bool:
        """A warm-up does so only to evaluate."""
        return self.mode != "sft" or self.eval_steps > 0

    @property
    def largest_group(self) -> int:
        """The most replies that are sampled for one prompt."""
        if self.mode == "chat":
            return 1
        return max(self.eval_n_samples, self.n_samples_per_prompt if self.mode == "train" else 1)

    @property
    def replies_an_update(self) -> int:
        return self.rollout_batch_size if self.mode == "sft" else self.train_batch_size or 1

    @property
    def method(self) -> str:
        """How the run learns, in words."""
        return "supervised learning" if self.mode == "sft" else "distillation" if self.teacher_alone else "GRPO"

    def has_reward(self, name: str) -> bool:
        return any(str(spec).partition("=")[0] == name for spec in self.rewards)

    @property
    def teacher_alone(self) -> bool:
        """Whether a teacher is the run's only signal."""
        return bool(self.teacher) and not (self.rewards or self.environment or self.agent or self.overlong_buffer)

    @property
    def code_makes_prompts(self) -> bool:
        """Whether the user or their code makes the prompt, from any column of a row or from none."""
        return bool(self.environment or self.agent) or self.mode == "chat"

    def pass_tokens(self, on_gpu: bool, longest_prompt: int) -> int:
        """The most that a pass holds, unless one sequence alone is longer."""
        return self.micro_train_tokens or max(GPU_PASS if on_gpu else CPU_PASS, 2 * longest_prompt)

    def __post_init__(self) -> None:
        self._check_limits()
        self._check_encoding()
        self.target_modules = tuple(" ".join(self.target_modules).replace(",", " ").split())
        for name in values.FOLDERS:
            setattr(self, name, os.path.expanduser(getattr(self, name)))
        self.init_lora_weights = self.init_lora_weights.lower()
        for name, value in _derived(vars(self)).items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        self.gradient_checkpointing |= self.offload_activations
        self.enable_engine_sleep |= self.offload_base
        if self.reward_pretrain and not self.has_reward("model"):
            self.rewards = (*self.rewards, "model")
        self.engine_url = tuple(map(values.set_apart, self.engine_url))
        if self.sync_method == "auto" and (self.max_staleness or self.engine_url):
            self.sync_method = "adapter"
        if self.use_wandb and os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
            self.use_wandb = "offline"  # so that a resume in another shell does not start to upload
        self._check_combinations()
        self._check_engine()

    def _check_limits(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            for kind, limit in option.metadata["limits"].items():
                if value is not None and not (math.isfinite(value) and _LIMITS[kind](value, limit)):
                    raise RunError(
                        f"--{option.name} is {value}, but must be {kind.replace('_', ' ')} {limit} "
                        f"({option.metadata['help']})"
                    )

    def _check_encoding(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise RunError(f"--encoding {self.encoding} is not one that Python knows, such as cp1252 or gbk") from None

    def _check_combinations(self) -> None:
        training, replies = self.mode == "train", self.rollout_batch_size * self.n_samples_per_prompt
        if training and self.n_samples_per_prompt == 1 and not self.teacher_alone:
            raise RunError(
                "--n_samples_per_prompt is 1, but must be at least 2, since rewards are compared within a group "
                "(1 is for a --teacher without rewards)"
            )
        for flag in ("dynamic_sampling", "curriculum"):
            if training and getattr(self, flag) and self.teacher_alone:
                raise RunError(f"with no --rewards every group is tied: drop --{flag}")
        if self.mode != "sft" and replies % (self.train_batch_size or replies):
            raise RunError(
                f"--train_batch_size {self.train_batch_size} must divide the step's {replies} replies "
                "(--rollout_batch_size x --n_samples_per_prompt)"
            )
        if self.agent and (self.tools or self.environment):
            raise RunError("an --agent brings its own tools and plays its own episode: drop --tools and --environment")
        if self.has_reward("model") and not self.reward_pretrain:
            raise RunError("--rewards model needs a --reward_pretrain")
        if (self.has_reward("judge") or self.judge_url) and not re.fullmatch(r"https?://[^\s@?#]+", self.judge_url):
            raise RunError(  # the address is not repeated, since it may hold a key
                "the judge needs a --judge_url such as http://host:30000/v1, with no login or query. Its key is "
                "taken from $JUDGE_API_KEY."
            )
        if self.overlong_buffer and (self.overlong_buffer_len or 0) > self.generate_max_len:
            raise RunError("--overlong_buffer_len is more than --generate_max_len")
        if self.pretrained_lora_path and self.init_lora_weights != "true":
            raise RunError("--pretrained_lora_path would overwrite --init_lora_weights: drop one")
        if self.load_checkpoint and not self.save_path:
            raise RunError("--load_checkpoint needs the --save_path to look in")
        if self.mode == "sft" and (self.teacher or self.max_staleness):
            raise RunError("--mode sft learns from no sampled reply: drop --teacher and --max_staleness")
        if self.trains and self.checkpoint:
            raise RunError(
                "--checkpoint is for --mode bench, chat and export: to train on, use --load_checkpoint or "
                "--pretrained_lora_path"
            )
        if self.checkpoint and self.bench_latest:
            raise RunError("--checkpoint and --bench_latest both choose what is scored: drop one")

    def _check_engine(self) -> None:
        if self.enable_engine_sleep and self.max_staleness:
            raise RunError("an engine that sleeps cannot sample ahead: drop --enable_engine_sleep or --max_staleness")
        if not self.engine_url:
            return
        if self.enable_engine_sleep:
            raise RunError("servers at --engine_url are not ours to put to sleep: drop --enable_engine_sleep")
        if self.sync_method != "adapter":
            raise RunError(
                "servers at --engine_url share no memory or disk with the trainer: use --sync_method adapter"
            )
        if self.engine_type == "builtin":
            raise RunError("--engine_url names SGLang servers: drop --engine_type builtin")
        if not all(url.startswith(("http://", "https://")) and "?" not in url for url in self.engine_url):
            raise RunError("--engine_url takes addresses such as http://host:30000, with no query")


def _derived(options: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from other options."""
    return {
        "lora_alpha": 2 * options["lora_rank"],
        "overlong_buffer_len": max(1, options["generate_max_len"] // 5),
        "train_batch_size": options["rollout_batch_size"] * options["n_samples_per_prompt"],
        "num_episodes": None if options["max_steps"] else 1,
        "loss_agg_mode": "seq-mean-token-mean" if options["use_gspo"] else Options.loss_agg_mode,
    }


def _of_built_in_task(options: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that it brings, if the run is on it."""
    if options["prompt_data"] != ARITHMETIC or options["environment"]:
        return {}
    defaults = dict(ARITHMETIC_DEFAULTS)
    if not options["num_episodes"]:
        defaults["max_steps"] = ARITHMETIC_STEPS
    if options["system_prompt_file"] or options["chat_template"] == "none":
        del defaults["system_prompt"]
    if options["tools"] or options["agent"]:
        del defaults["generate_max_len"]  # a call and its result need more room than a sum
    return defaults
