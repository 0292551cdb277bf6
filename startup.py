"""Options to the parts of a run, cheapest checks first, so that a mistake costs seconds."""

import importlib.util
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

import ckpt
import evaluation
import fsdp
import lora
import metrics
import models
import prompts
import ranks
import sglang_engine
from _lora_grpo.run import hardware
from ckpt import Checkpoint
from engine import Engine, Group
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
class Outcome:
    adapter: Path  # a plain PEFT folder
    scores: dict[str, float]  # of the last evaluation, by tag


@dataclass
class Run:
    opts: Options  # with every `auto` and default path filled in
    done: int  # steps that an earlier launch trained
    steps: int
    rollout: Rollout
    trainer: Trainer
    sync: Sync
    probe: Probe
    log: Log
    held_out: list[Prompts]
    rewards: Rewards
    _scores: dict[str, list[evaluation.Result]] = field(default_factory=dict)

    def steps_to_go(self) -> Iterator[int]:
        """The steps that are left, counted from 1. A fresh run is evaluated before the first."""
        if self.held_out and self.done == 0:
            self.log.write(0, self._evaluate_current(0))
        while self.done < self.steps and not self.rollout.exhausted():
            yield self.done + 1

    def record(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None:
        """Log a finished step, and evaluate and save where that is due."""
        opts, self.done = self.opts, step
        self.log.progress(step, self.steps, metrics)
        if self.held_out and (step % opts.eval_steps == 0 or step == self.steps or self.rollout.exhausted()):
            metrics |= self._evaluate_current(step)
        self.log.replies(step, groups)
        self.log.write(step, metrics)
        if opts.save_steps and step % opts.save_steps == 0:
            ckpt.save(self.trainer, self.sync, self.rollout.position(), step, opts)

    def finish(self) -> Outcome:
        """Save the final adapter, and sum the run up."""
        final = ckpt.save(self.trainer, self.sync, self.rollout.position(), self.done, self.opts, final=True)
        if self._scores:
            notice(f"\n{evaluation.table(self._scores)}\n")
        notice(f"Adapter: {final}\nCurves:  tensorboard --logdir {Path(self.opts.save_path) / 'tensorboard'}")
        return Outcome(final, evaluation.tags("eval", next(reversed(self._scores.values()), [])))

    def _evaluate_current(self, step: int) -> dict[str, float]:
        with self.sync.current(step):
            self._scores[f"step {step}"] = results = self.evaluate(step)
        return evaluation.tags("eval", results)

    def evaluate(self, step: int) -> list[evaluation.Result]:
        stop_ids = self.trainer.policy.base.stop_ids
        return evaluation.evaluate(self.rollout, self.held_out, self.rewards.weights, stop_ids, self.opts, step)


@contextmanager
def start(opts: Options) -> Iterator[Run]:
    """A run whose engine is proved and serves the right weights. Leaving the block stops the engine."""
    ranks.start()
    opts = with_paths(opts)
    settings = lora.Settings(
        opts.lora_rank, opts.lora_alpha, opts.lora_dropout, opts.target_modules, opts.init_lora_weights
    )
    rewards = Rewards(opts.rewards or ["accuracy"], opts.brevity_chars)
    if opts.use_wandb and not importlib.util.find_spec("wandb"):
        raise RunError("--use_wandb needs the client: pip install wandb")
    resumed = _checkpoint_to_continue(opts)
    base = models.describe(opts)
    opts = replace(opts, prompt_max_len=_longest_prompt(opts, base))
    train, held_out = prompts.load(opts, base.tokenizer, base.images)
    if train.lightrft and not opts.rewards:
        rewards = Rewards(specs := ("accuracy=0.9", "format=0.1"))
        opts = replace(opts, rewards=specs)
    for data in (train, *held_out):
        if data.missing_answer and "accuracy" in rewards.weights:
            raise RunError(f"{data.missing_answer}. The accuracy reward needs one.")
    layers = lora.targets(base.skeleton(), settings)
    if resumed:
        resumed.check_fits(base, settings, layers, train.ordering(opts) if opts.mode == "train" else {})
    opts = replace(
        opts,
        rewards=opts.rewards or ("accuracy",),
        dtype="bf16" if base.dtype == torch.bfloat16 else "fp32",
        engine_type="sglang" if hardware.uses_sglang(opts, base, settings, layers) else "builtin",
    )
    hardware.tune_for_device(opts)
    notice(f"{base.name} in {opts.dtype} on {ranks.size()} x {ranks.device().type}, {opts.engine_type} engine")

    with ExitStack() as stack:
        if opts.mode == "train":
            stack.enter_context(metrics.claim(Path(opts.save_path)))
        trainer = _trainer(opts, base, settings, train, resumed)
        ranks.free_gpu_cache()  # SGLang sizes itself by the memory that is free
        sglang = opts.engine_type == "sglang"
        engine: Engine = (
            sglang_engine.SglangEngine(base, opts) if sglang else BuiltinEngine(base, opts.max_staleness > 0)
        )
        stack.callback(engine.close)
        sync = Sync(trainer.policy, engine, opts)
        probe = Probe(trainer, engine, sync, opts)
        probe.prove(train[train.indices[0] if train.first_with_image is None else train.first_with_image])
        done = version = resumed.step if resumed else 0
        lagging = resumed.tensors("engine") if resumed and opts.sync_interval > 1 else {}
        if resumed and lagging and done - resumed.state["engine_version"] <= done % opts.sync_interval:
            version = resumed.state["engine_version"]
        sync.publish(version, trainer.policy.sharded(lagging) if version != done else None)
        rollout = Rollout(engine, base, train, rewards, opts, resumed.state["data"] if resumed else None)
        log = stack.enter_context(closing(Log(opts, None if opts.mode == "bench" else done + bool(resumed))))
        a_pass = math.ceil(len(train.indices) / opts.rollout_batch_size)
        steps = min(filter(None, (opts.max_steps, opts.num_episodes and opts.num_episodes * a_pass)))
        yield Run(opts, done, steps, rollout, trainer, sync, probe, log, held_out, rewards)


def with_paths(opts: Options) -> Options:
    save_path = opts.save_path or ranks.gather(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")[0]
    return replace(opts, save_path=save_path, ckpt_path=opts.ckpt_path or save_path)


def newest_checkpoint(opts: Options) -> Checkpoint:
    if not (found := ckpt.find(opts)):
        raise RunError(f"--mode {opts.mode} found no checkpoint in {opts.ckpt_path}")
    return found[-1]


def _checkpoint_to_continue(opts: Options) -> Checkpoint | None:
    newest = None
    if opts.mode != "train":
        newest = newest_checkpoint(opts)
    elif opts.load_checkpoint:
        newest = next(reversed(ckpt.find(opts)), None)
        if not newest and (folder := ckpt.occupied(opts)):
            raise RunError(f"{folder} cannot be resumed, and starting afresh would overwrite it: move it away")
        notice(
            f"Continuing from {newest.path}, after step {newest.step}"
            if newest
            else "No checkpoint yet: starting afresh"
        )
    elif ckpt.occupied(opts) or any(row["step"] for row in metrics.logged_rows(Path(opts.save_path))):
        raise RunError(
            f"{ckpt.occupied(opts) or opts.save_path} holds an earlier run's results. Continue it with "
            "--load_checkpoint, or choose another --save_path and --ckpt_path."
        )
    if len(set(ranks.gather(newest and newest.step))) > 1:
        raise RunError(f"the ranks see different checkpoints in {opts.ckpt_path}: it must be on a disk that all share")
    return newest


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
    policy = fsdp.load_policy(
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
