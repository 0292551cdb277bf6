"""GRPO on a LoRA adapter: FSDP2 trains, and an engine on the same devices samples.

    torchrun --nproc-per-node 8 train_colocate.py --lora_rank 64 [flags]     (--help lists them)

Each step samples a group of replies for each prompt, scores them, and moves the adapter towards those that beat
their group. `grpo_step` is that step, `loop` repeats it, and `start` wires its parts. `grpo.py` says where it departs
from the paper. The other modes stand at the end.
"""

import sys

from lora_grpo import progress
from lora_grpo.errors import RunError, notice, reported_once
from lora_grpo.imports import addon, siblings

with siblings(__file__):  # the files beside this one, even if the caller has a rewards.py or an options.py too
    from options import Options


def report(opts: Options) -> None:
    """Write a page on what a run learned, and on how it compares with others."""
    with addon("--mode report"):
        from lora_grpo.addons import report
    report.write(opts.save_path, opts.compare)


if __name__ == "__main__":  # before the slow imports, so that --help and a wrong flag answer at once
    with reported_once():
        _options = Options.parse()
        if _options.mode == "report":  # which needs none of them
            report(_options)
            sys.exit()
    progress.now_in("start-up")

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lora_grpo import ranks
from lora_grpo.logs import evaluation
from lora_grpo.logs.evaluation import Evaluator, HeldOutLoss
from lora_grpo.logs.log import Log, timed
from lora_grpo.records import Group
from lora_grpo.runtime import hardware, memory
from lora_grpo.runtime.memory_estimate import Sizes
from lora_grpo.runtime.session import Session, with_paths

with siblings(__file__):
    import ckpt
    import engine
    import grpo
    import lora
    import packing
    import prompts
    import rewards as rewarding
    import rollout as rollouts
    from policy import describe, load_policy, lora_settings, shard
    from probe import Probe
    from rewards import Rewards
    from rollout import Rollout
    from sync import Sync
    from trainer import Trainer


Annotator = Callable[[Sequence[Group]], None]  # writes columns or advantages into a step's replies


@dataclass
class Run:
    """The parts of a run, as `start` has wired them."""

    opts: Options  # with every `auto` and default path filled in
    done: int  # steps that an earlier launch has trained
    steps: int
    task: prompts.Task
    rewards: Rewards
    rollout: Rollout
    annotators: list[Annotator]
    trainer: Trainer
    sync: Sync
    probe: Probe
    saver: ckpt.Saver
    evaluator: Evaluator
    log: Log


@dataclass
class Outcome:
    adapter: Path  # a plain PEFT folder
    scores: dict[str, float]  # of the last evaluation, by tag


def grpo_step(run: Run, step: int, metrics: dict[str, float]) -> list[Group]:
    """Sample, score, update and sync. It gives the step's groups, and none once the prompts have run out."""
    opts, trainer, sync = run.opts, run.trainer, run.sync
    groups = run.rollout.sample(step, run.steps, sync.version, metrics)  # replies, with their rewards
    if not groups:
        return []
    grpo.assign_advantages(groups, opts)
    with timed(metrics, "time/train"):
        sync.before_training()
        for annotate in run.annotators:  # such as a teacher
            annotate(groups)
        updates = packing.plan(groups, trainer.policy.base, opts)  # this rank's passes of each update
        metrics |= trainer.train(updates, grpo.pass_loss, step, grpo.learning_rate(step, run.steps, opts))
        run.probe.watch(groups, metrics, step)  # did the engine have the weights that it claims?
    with timed(metrics, "time/sync"):
        metrics |= sync.after_training(step)
    return groups


def train(opts: Options) -> Outcome:
    if not opts.trains:
        raise RunError(f"train() would train, and the mode is {opts.mode}: call main()")
    if opts.mode == "sft":
        return warm_up(opts)
    with start(opts) as run:
        return loop(run, grpo_step)


def loop(run: Run, take_step: Callable[[Run, int, dict[str, float]], list[Group]]) -> Outcome:
    """Repeat any step, with the logs, checkpoints and evaluations around it."""
    opts, saver, done = run.opts, run.saver, run.done
    if opts.eval_steps and done % opts.eval_steps == 0:
        evaluate(run, done)
    for step in range(done + 1, run.steps + 1):
        metrics: dict[str, float] = {}
        with timed(metrics, "time/step"), run.log.keeping(f"trajectories/step{step}.jsonl", run.rollout.latest):
            groups = take_step(run, step, metrics)
            if not groups:
                break  # the prompts have run out
            snapshot = saver.snapshot(step)
        saver.keep(snapshot, run.log.entry(step, run.steps, groups, metrics))  # once logged, no stop loses it
        done = step
        if opts.save_steps and step % opts.save_steps == 0:
            saver.save_periodic()
        if opts.eval_steps and step % opts.eval_steps == 0:
            evaluate(run, step)
    run.trainer.require_an_update()
    evaluate(run, done)
    adapter = saver.save_final(done, run.evaluator.before_and_after(done))
    sum_up(run, done, adapter)
    return Outcome(adapter, run.log.scores(done))


def evaluate(run: Run, step: int) -> None:
    """Score the trainer's weights on the held-out sets, unless this step has its scores."""
    run.saver.wait()
    if not run.evaluator.sets or run.log.scores(step):
        return
    with run.sync.current(step), run.log.keeping(f"evaluations/step{step}.jsonl", run.rollout.latest):
        results = run.evaluator.evaluate(step)
    if run.opts.save_best and (main := run.evaluator.main(step)):
        score = {"of": main.name, "rewards": run.rollout.weights, "value": main.mean}
        run.saver.save_if_best(step, score, not main.is_loss, run.evaluator.before_and_after(step))
    tags = evaluation.tags(results) | run.rollout.spent("judge/eval_")
    if step == 0 and run.opts.teacher:  # so that its curve begins at the untrained model
        tags["actor/teacher_kl"] = next(result.mean for result in results if result.is_loss)
    run.log.add(step, tags)  # last, since this marks the evaluation as done


def sum_up(run: Run, step: int, adapter: Path) -> None:
    """A run's last lines."""
    opts, results = run.opts, run.evaluator.results
    if results:
        notice(f"\n{evaluation.table(results)}")
    python = shlex.join([sys.executable, __file__])
    best = ckpt.best(opts) if opts.save_best else None
    notice(f"\nBest:    {best.path} (step {best.step})" if best else "")
    notice(f"Adapter: {adapter}\nCurves:  tensorboard --logdir {adapter.with_name('tensorboard')}")
    notice(f"Report:  {python} --mode report --save_path {shlex.quote(opts.save_path)}")
    if fall := run.evaluator.fall(step):
        kept = "" if opts.save_best else ", and --save_best would keep the best step"
        notice(f"\nWarning: {fall}. A lower --actor_learning_rate may help{kept}.")


@contextmanager
def start(opts: Options) -> Iterator[Run]:
    """The parts of a run, with an engine that is proved to follow. If the block fails, the last step is saved."""
    with Session(opts) as session:  # the ranks, the signals and the run's folder
        # All that needs no weights comes first, so that a mistake costs seconds.
        given, resumed = session.enter(ckpt.starting_point(session.opts))
        opts, settings = given, lora_settings(given)
        rewards = session.own(Rewards(opts.rewards, opts))
        base = describe(opts)
        hardware.check_dtype(base.dtype)
        teachers_base, teachers_bytes = None, 0.0
        if opts.teacher:
            with addon("--teacher"):
                from lora_grpo.addons import distillation
            teachers_base = distillation.describe_teacher(base, opts, describe)
            teachers_bytes = distillation.bytes_a_rank(teachers_base)

        ranks.now_in("the reading of the data")
        opts = replace(opts, pretrain=base.name, prompt_max_len=prompts.longest_prompt(opts, base))
        episodes = session.own(rollouts.episodes(opts, base))  # one turn; or tools, an environment or an agent
        opts, task = prompts.load(opts, base, episodes.schemas, episodes.own_tasks)
        opts, weights = rewarding.settle(opts, rewards.weights, task, episodes.own_reward)

        skeleton = base.skeleton()
        if resumed:
            settings = ckpt.settings_of(resumed, settings, skeleton)
        layers = lora.targets(skeleton, settings)
        opts = engine.choose(opts, base, settings, layers, task.has_images)
        sizes = Sizes.of(base, skeleton, lora.blocks(skeleton), layers, settings.rank)
        others = teachers_bytes + rewards.bytes_on_device(base.dtype)
        grows = opts.tools or opts.code_makes_prompts or opts.mode == "sft"  # then a prompt is more than its row
        sets = None if grows else [task.train] * opts.trains + task.held_out
        any_engine = given.engine_type != "sglang" and given.sync_method in ("auto", "adapter")
        plan = memory.plan(opts, sizes, sets, others, any_engine)  # the savings that make the run fit
        opts = plan.opts
        if resumed:
            ckpt.check(resumed, ckpt.shape(base, settings, layers), task.train, opts)
        session.begin(opts)

        ranks.now_in("the loading of the weights")
        calibration = task.calibration(settings.rank) if settings.calibrates and not resumed else []
        policy = load_policy(base, settings, opts, resumed, calibration)
        rewards.load_weights(base.dtype)  # of a reward model, if there is one
        annotators: list[Annotator] = []
        held_out_losses: dict[str, HeldOutLoss] = {}
        if opts.teacher:
            teacher = distillation.Teacher(policy, teachers_base, opts, shard, packing.scored)
            annotators, held_out_losses = [teacher.score], {"teacher_kl": teacher.kl}
        trainer = Trainer(policy, opts)
        if resumed:
            ckpt.restore(resumed, trainer, opts)
        done, position = (resumed.step, resumed.state["data"]) if resumed else (0, None)

        ranks.now_in("the start of the engine")
        sampler = session.own(engine.start(base, skeleton, layers, opts, plan.cache_bytes))
        sync = Sync(policy, settings, sampler, opts)
        probe = Probe(trainer, sampler, sync, opts)
        if opts.samples:
            probe.prove(task.probe_prompt())
            sync.publish(*ckpt.live_version(resumed, policy, opts))

        steps = task.steps(opts)
        rollout = Rollout(sampler, base, task.train, rewards, opts, position, episodes, weights, steps)
        saver = ckpt.Saver(trainer, settings, opts, session.emergency, rollout.position, sync, resumed)
        log = session.own(Log(opts, done + 1 if resumed else 0, session.emergency.lock, writes=opts.mode != "chat"))
        evaluator = Evaluator(task.held_out, rollout.held_out, weights, base.stop_ids, held_out_losses, log, opts)
        yield Run(opts, done, steps, task, rewards, rollout, annotators, trainer, sync, probe, saver, evaluator, log)


# The other modes. Each is an add-on, and a caller of `start` or of nothing.


def warm_up(opts: Options) -> Outcome:
    """The same loop on the rows' own replies. The engine gets weights only to evaluate."""
    with addon("--mode sft"):
        from lora_grpo.addons.sft import warm_up as sft

    with start(sft.options(opts)) as run:
        learner = sft.WarmUp(run.trainer, packing.plan, run.task.train, run.opts)
        evaluator = run.evaluator.with_loss("nll", lambda data, rows, sampled: learner.nll(data, rows))

        def sft_step(run: Run, step: int, metrics: dict[str, float]) -> list[Group]:
            run.sync.before_training()
            rows = run.rollout.take(run.opts.rollout_batch_size)
            return learner.train(rows, step, grpo.learning_rate(step, run.steps, run.opts), metrics)

        return loop(replace(run, evaluator=evaluator), sft_step)


def bench(opts: Options) -> None:
    """Score the base model and the run's checkpoints, or the one that --checkpoint names."""
    with addon("--mode bench"):
        from lora_grpo.addons import bench
    with start(opts) as run:
        bench.bench(run, ckpt.to_bench(run.opts) if ranks.rank() == 0 else [], ckpt.read)


def chat(opts: Options) -> None:
    """Talk to the run's newest checkpoint, or to the one that --checkpoint names."""
    with addon("--mode chat"):
        from lora_grpo.addons import chat
    with chat.options(opts) as opts, start(opts) as run:
        chat.ChatSession(run.task.train, run.rollout.held_out, run.trainer.policy, run.sync.send, run.opts).run()


def export(opts: Options) -> None:
    """Merge the run's newest checkpoint into its base, or the one that --checkpoint names."""
    with addon("--mode export"):
        from lora_grpo.addons import export
    ranks.start()
    opts = with_paths(opts)
    if ranks.rank() == 0:
        checkpoint = ckpt.chosen(opts)
        export.export(describe(opts), checkpoint, opts)


def main(opts: Options) -> None:
    modes = {"train": train, "sft": warm_up, "bench": bench, "chat": chat, "export": export, "report": report}
    modes[opts.mode](opts)


if __name__ == "__main__":
    with reported_once():
        progress.hide()
        main(_options)
        ranks.stop()
