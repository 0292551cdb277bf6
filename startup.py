"""Options to the parts of a run, cheapest checks first, so that a mistake costs seconds."""

import importlib.util
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import ckpt
import distil
import lora
import models
import policy_model
import prompts
import ranks
import sglang_engine
from _lora_grpo.run import hardware, lock, pulse, resume, signals
from _lora_grpo.run.rescue import Rescue
from _lora_grpo.run.running import Outcome as Outcome
from _lora_grpo.run.running import Run
from _lora_grpo.scoring import golds
from _lora_grpo.sglang import naming
from ckpt import Checkpoint
from engine import Engine
from episodes import Episodes
from errors import RunError, notice
from metrics import Log
from models import Base
from options import Options
from probe import Probe
from prompts import Prompts
from rewards import Rewards
from rollout import Rollout
from sampler import BuiltinEngine
from sync import Sync
from trainer import Trainer


@dataclass
class _Plan:
    """All that is settled before any weights load."""

    opts: Options
    base: Base
    settings: lora.Settings
    rewards: Rewards
    train: Prompts
    held_out: list[Prompts]
    episodes: Episodes | None
    resumed: Checkpoint | None


@contextmanager
def start(opts: Options) -> Iterator[Run]:
    """A run whose engine is proved and serves the right weights. Leaving the block stops the engine.

    If a signal or an error ends the block, the last step that `Run.record` saw is saved first.
    """
    rescue = Rescue()
    with ExitStack() as stack:
        stack.enter_context(signals.watched(rescue.end_process))
        ranks.start()
        stack.enter_context(pulse.beating(rescue.end_process))
        opts = with_paths(opts)
        folder = Path(opts.save_path)
        # Another run may still be writing in an old folder, and a mistake should not leave a new one behind.
        is_old = folder.exists()
        if opts.mode == "train" and is_old:
            stack.enter_context(lock.claim(folder))
        plan = _plan(opts, stack)
        if opts.mode == "train" and not is_old:
            stack.enter_context(lock.claim(folder))
        lock.require_writable(folder, "--save_path")
        if opts.mode == "train" and ranks.rank() == 0:
            lock.require_writable(Path(opts.ckpt_path), "--ckpt_path")
        run = _build(plan, rescue, stack)
        try:
            yield run
        except BaseException:
            rescue.save_and_tell()
            raise


def with_paths(opts: Options) -> Options:
    save_path = opts.save_path or ranks.gather(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")[0]
    return replace(opts, save_path=save_path, ckpt_path=opts.ckpt_path or save_path)


def _plan(opts: Options, stack: ExitStack) -> _Plan:
    settings = lora.Settings(
        opts.lora_rank, opts.lora_alpha, opts.lora_dropout, opts.target_modules, opts.init_lora_weights
    )
    rewards = _rewards(opts, stack)  # a mistake in a reward's file shows before the data loads
    if opts.use_wandb and not importlib.util.find_spec("wandb"):
        raise RunError("--use_wandb needs the client: pip install wandb")
    resumed = resume.starting_point(opts)
    base = models.describe(opts)
    if opts.teacher:
        distil.describe(base, opts)
    opts = replace(opts, pretrain=base.name, prompt_max_len=_longest_prompt(opts, base))

    episodes = stack.enter_context(closing(Episodes(opts, base))) if opts.tools or opts.environment else None
    train, held_out = episodes.load_prompts() if episodes else prompts.load(opts, base.tokenizer, base.images)
    specs = episodes.reward_specs(opts.rewards) if episodes else opts.rewards
    if not (specs or opts.teacher):
        specs = ("accuracy=0.9", "format=0.1") if train.lightrft else ("accuracy",)
    if specs != opts.rewards:
        opts = replace(opts, rewards=specs)
        rewards = _rewards(opts, stack)
    _check_data(opts, rewards, train, held_out)

    skeleton = base.skeleton()
    if resumed:
        settings = _as_in_checkpoint(settings, skeleton, resumed)
    layers = lora.targets(skeleton, settings)
    if resumed:
        resumed.check_fits(base, settings, layers, train.ordering(opts) if opts.mode == "train" else {})
    has_images = any(data.first_with_image is not None for data in (train, *held_out))
    opts = replace(
        opts,
        dtype="bf16" if base.dtype == torch.bfloat16 else "fp32",
        engine_type="sglang" if hardware.uses_sglang(opts, base, settings, layers, has_images) else "builtin",
    )
    if opts.sync_method == "auto":  # a merge samples faster, but only in fp32 is it exact
        can_serve = opts.engine_type == "builtin" or not naming.why_not_adapter(layers)
        opts = replace(opts, sync_method="adapter" if opts.dtype == "bf16" and can_serve else "merged")
    if resumed and opts.mode == "train":
        resume.tell_changes(resumed, opts)
    hardware.tune_for_device(opts)
    notice(f"{base.name} in {opts.dtype} on {ranks.size()} x {ranks.device().type}, {opts.engine_type} engine")
    return _Plan(opts, base, settings, rewards, train, held_out, episodes, resumed)


def _build(plan: _Plan, rescue: Rescue, stack: ExitStack) -> Run:
    opts, base, train, resumed = plan.opts, plan.base, plan.train, plan.resumed
    trainer = _trainer(opts, base, plan.settings, train, resumed)
    ranks.free_gpu_cache()  # SGLang sizes itself by the memory that is free
    engine = stack.enter_context(closing(_engine(base, opts)))
    sync = Sync(trainer.policy, engine, opts)
    probe = Probe(trainer, engine, sync, opts)
    probe.prove(train[train.indices[0] if train.first_with_image is None else train.first_with_image])
    _publish_first_weights(sync, trainer, resumed, opts)
    position = resumed.state["data"] if resumed else None
    rollout = Rollout(engine, base, train, plan.rewards, opts, position, plan.episodes)
    done = resumed.step if resumed else 0
    first_step = done + 1 if resumed else 0
    log = stack.enter_context(closing(Log(opts, first_step if opts.mode == "train" else None)))
    return Run(opts, done, _steps(opts, train), rollout, trainer, sync, probe, log, plan.held_out, plan.rewards, rescue)


def _rewards(opts: Options, stack: ExitStack) -> Rewards:
    rewards = Rewards(opts.rewards, opts.brevity_chars, opts.reward_workers, opts.reward_timeout)
    return stack.enter_context(closing(rewards))


def _check_data(opts: Options, rewards: Rewards, train: Prompts, held_out: list[Prompts]) -> None:
    if "accuracy" in rewards.weights:
        for data in (train, *held_out):
            if data.missing_answer:
                raise RunError(f"{data.missing_answer}. The accuracy reward needs one.")
            golds.check(data, list(rewards.weights) == ["accuracy"] and not opts.teacher)
    if opts.save_best and opts.mode == "train" and not held_out:
        raise RunError("--save_best needs an evaluation: give --eval_data or --eval_holdout, and --eval_steps above 0")


def _as_in_checkpoint(settings: lora.Settings, skeleton: torch.nn.Module, resumed: Checkpoint) -> lora.Settings:
    """In the first release, `all-linear` took a mixture of experts' routers and not its experts."""
    if "all-linear" in settings.targets and lora.experts(skeleton):
        linear = lora.linear(skeleton)
        if set(resumed.layers()) == set(linear):
            return replace(settings, targets=linear)
    return settings


def _engine(base: Base, opts: Options) -> Engine:
    if opts.engine_type == "sglang":
        return sglang_engine.SglangEngine(base, opts)
    return BuiltinEngine(base, background=opts.max_staleness > 0)


def _publish_first_weights(sync: Sync, trainer: Trainer, resumed: Checkpoint | None, opts: Options) -> None:
    """Between two syncs of --sync_interval, the engine goes on with the older weights that it had."""
    if not resumed:
        sync.publish(0)
        return
    version = resumed.state["engine_version"]
    if 0 < resumed.step - version <= resumed.step % opts.sync_interval:
        sync.publish(version, trainer.policy.sharded(resumed.tensors("engine")))
    else:
        sync.publish(resumed.step)


def _steps(opts: Options, train: Prompts) -> int:
    limits = [opts.max_steps] if opts.max_steps else []
    if opts.num_episodes:
        limits.append(opts.num_episodes * math.ceil(len(train.indices) / opts.rollout_batch_size))
    return min(limits)


def _longest_prompt(opts: Options, base: Base) -> int:
    """A prompt and its reply must fit the model's context, or SGLang would refuse them mid-run."""
    context = getattr(base.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if opts.generate_max_len + 1 >= context:
        raise RunError(f"--generate_max_len {opts.generate_max_len} leaves no room in the model's {context} positions")
    return min(opts.prompt_max_len, context - opts.generate_max_len - 1)


def _trainer(opts: Options, base: Base, settings: lora.Settings, train: Prompts, resumed: Checkpoint | None) -> Trainer:
    torch.manual_seed(opts.seed)
    start = None
    if resumed:  # a run that stored no first adapter began at the bare base
        start = resumed.tensors("start") or {name: t * (".lora_A." in name) for name, t in resumed.adapter().items()}
    policy = policy_model.load_policy(
        base,
        settings,
        warm_start="" if resumed else opts.pretrained_lora_path,
        start=start,
        calibration=_calibration(train, max(256, 2 * settings.rank)) if settings.calibrates and not resumed else (),
        gradient_checkpointing=opts.gradient_checkpointing,
    )
    trainer = Trainer(policy, opts)
    if resumed:
        ckpt.restore(resumed, trainer)
    return trainer


def _calibration(train: Prompts, width: int, count: int = 16) -> list[torch.Tensor]:
    """The text of the first training prompts, end to end, in rows wide enough to decompose."""
    ids: list[int] = []
    for index in train.indices:
        if len(ids) < count * width:
            ids += train[index].bare_ids
    ids *= math.ceil(width / len(ids))
    return list(torch.tensor(ids[: min(count, len(ids) // width) * width]).view(-1, 1, width))
