"""What a run shows for its work: evaluation, the best checkpoint, bench and export."""

import itertools
import json
import re
import shutil
from statistics import fmean

import pytest
import torch
import transformers
from gpu_checks import tiny
from hypothesis import given
from hypothesis import strategies as st
from support import (
    REWARD,
    adapter,
    assert_close,
    lines,
    metrics,
    plain_logprobs,
    plain_model,
    replies,
    run,
    write_lines,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_colocate
from lora_grpo.errors import RunError
from lora_grpo.logs import evaluation
from options import Options

SOMETIMES = """
def even(completions, completion_ids, **columns):
    return [None if len(ids) % 2 else len(ids) for ids in completion_ids]
"""


def command(line):
    train_colocate.main(Options.parse(line.split()))


def board(out):
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    return {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=7), st.integers(1, 7))
def test_best_of_k_is_the_mean_over_all_choices(values, k):
    k = min(k, len(values))
    assert evaluation.best_of(values, k) == pytest.approx(fmean(map(max, itertools.combinations(values, k))), abs=1e-9)


def test_pass_best_and_worst_at_k():
    tags = evaluation.Result("set", "accuracy", [[1, 0, 1, 0], [0, 0, 0, 0]], 4).metrics("eval")
    wanted = {
        "mean@4": 0.25,
        "pass@2": 5 / 12,
        "best@2": 5 / 12,
        "worst@2": 1 / 12,
        "pass@4": 0.5,
        "best@4": 0.5,
        "worst@4": 0,
    }
    assert tags == pytest.approx({f"eval/set/accuracy/{tag}": value for tag, value in wanted.items()})


@pytest.mark.parametrize("method", ["merged", "adapter"])
def test_evaluation_sees_current_weights_and_changes_nothing(llama, tmp_path, method):
    more = f"--sync_interval 2 --max_steps 4 --sync_method {method} --max_eval_samples 6 --eval_n_samples 2"
    quiet, out = run(llama, tmp_path / "quiet", more), run(llama, tmp_path / "loud", f"{more} --eval_steps 1")
    assert_close(adapter(out), adapter(quiet), 0)
    assert [replies(out, step)[0]["weight_version"] for step in (1, 2, 3, 4)] == [0, 0, 2, 2]
    train_colocate.main(Options.parse(["--mode", "bench", "--save_path", str(out)]))
    scores = [
        [r[tag] for r in metrics(out) if (tag := f"{kind}/arithmetic/reward/mean@2") in r] for kind in ("eval", "bench")
    ]
    assert scores[0] == scores[1] and len(set(scores[0])) == 5


def test_trinity_rfts_acceptance_scenario(llama, tmp_path, capsys):
    for split in ("train", "test"):
        rows = [{"question": f"{split} {i} + 1?", "answer": f"Add one.\n#### {i + 1}"} for i in range(8)]
        write_lines(tmp_path / f"gsm8k/{split}.jsonl", rows)
    more = f"--prompt_data {tmp_path}/gsm8k --rewards accuracy --rollout_batch_size 4 --max_steps 2 --save_steps 2"
    out = run(
        llama, tmp_path / "run", f"{more} --sync_method checkpoint --sync_interval 2 --eval_steps 2 --eval_n_samples 8"
    )
    for area in ("rollout/", "actor/", "time/"):
        assert {steps[-1] for tag, steps in board(out).items() if tag.startswith(area)} == {2}
    assert len(adapter(out, "global_step2_lora")) == 28
    out = out.rename(tmp_path / "moved")
    train_colocate.main(Options.parse(["--mode", "bench", "--save_path", str(out)]))
    tags = board(out)
    for kind, measure, k in itertools.product(("eval", "bench"), ("pass", "best", "worst"), (2, 4, 8)):
        assert tags[f"{kind}/gsm8k/accuracy/{measure}@{k}"] == tags[f"{kind}/gsm8k/accuracy/mean@8"] == [0, 2]
    capsys.readouterr()
    train_colocate.main(Options.parse(["--mode", "bench", "--save_path", str(out), "--bench_latest"]))
    table = capsys.readouterr().out.rpartition("\n\n")[2].splitlines()
    assert len(table) == 2 and table[1].startswith("step 2") and "±" in table[1]
    assert [row["step"] for row in metrics(out)] == [0, 1, 2, 0, 2]


@pytest.mark.parametrize("init", ["true", "pissa_niter_3", "loftq"])
def test_the_exported_model_gives_the_adapters_logits(llama, tmp_path, init):
    out = run(llama, tmp_path, f"--init_lora_weights {init}")
    train_colocate.main(Options.parse(["--mode", "export", "--save_path", str(out)]))
    ids = torch.arange(30)[None]
    wanted = plain_model(llama, out / "final_ckpt")(ids).logits
    torch.testing.assert_close(plain_model(out / "merged")(ids).logits, wanted, rtol=1e-4, atol=1e-4)
    assert (plain_model(llama)(ids).logits - wanted).abs().max() > 0.01 and (out / "merged/tokenizer.json").exists()


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", """--chat_template {folder}/t.jinja --chat_template_kwargs {{"mood":"it's","n":[true,null]}}"""),
        ("llama", "--chat_template none"),
        ("qwen2_5_vl", "--chat_template {folder}/t.jinja"),
    ],
)
def test_the_adapter_and_the_export_are_served_with_the_runs_template(model, tmp_path, family, more):
    (tmp_path / "t.jinja").write_text("{{ mood }}{{ n }}{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:")
    data = write_lines(tmp_path / "rows.jsonl", [{"question": "Why?"}])
    out = run(model(family), tmp_path / "run", f"--max_steps 1 --prompt_data {data} {more.format(folder=tmp_path)}")
    (tmp_path / "t.jinja").unlink()
    command(f"--mode export --save_path {out}")
    chat, trained = [{"role": "user", "content": "Why?"}], replies(out, 1)[0]
    for folder in ("final_ckpt", "global_step1_lora", "merged"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(out / folder)
        assert tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == trained["prompt_ids"]
        if family != "llama":
            assert transformers.AutoProcessor.from_pretrained(out / folder).chat_template == tokenizer.chat_template


@pytest.fixture(scope="module")
def scored(llama, tmp_path_factory):
    """A run with two rewards, stopped and resumed halfway, that keeps only its last periodic checkpoint."""
    out = tmp_path_factory.mktemp("scored")
    (out / "sometimes.py").write_text(SOMETIMES)
    more = (
        f"--rewards {REWARD}=2 {out}/sometimes.py:even=0.1 --eval_steps 1 --max_eval_samples 5 --eval_n_samples 4 "
        "--save_best --max_ckpt_num 1 --load_checkpoint"
    )
    run(llama, out, f"{more} --max_steps 3")
    return run(llama, out, f"{more} --max_steps 5")


def test_every_held_out_reply_is_saved_and_gives_the_logged_scores(scored):
    for row in metrics(scored):
        found = lines(scored / f"evaluations/step{row['step']}.jsonl")
        assert len(found) == 20 and found[0].keys() == {"set", *replies(scored, 1)[0]}
        assert all(len(reply["mask"]) == len(reply["logprobs"]) == len(reply["response_ids"]) for reply in found)
        measures = [tag.split("/")[2] for tag in row if tag.endswith("/mean@4")]
        assert measures == ["score", "even", "reward", "accuracy"]
        assert row["eval/arithmetic/reward/mean@4"] == pytest.approx(fmean(reply["reward"] for reply in found))
        lengths, cut = ([len(reply["mask"]) for reply in found], [not reply["finished"] for reply in found])
        facts = [row[f"eval/arithmetic/{name}"] for name in ("response_len", "truncated", "left_out")]
        assert facts == pytest.approx([fmean(lengths), fmean(cut), 0]) and 0 < fmean(cut) < 1
        problems = [[len(reply["response_ids"]) for reply in found[first : first + 4]] for first in range(0, 20, 4)]
        even = [[length for length in lengths if length % 2 == 0] for lengths in problems]
        assert row["eval/arithmetic/even/mean@4"] == pytest.approx(fmean(map(fmean, filter(None, even))))


def test_a_step_logs_its_speed_and_memory_and_tensorboard_has_the_options(scored):
    row, tokens = metrics(scored)[1], sum(sum(reply["mask"]) for reply in replies(scored, 1))
    assert row["perf/tokens_per_s"] == pytest.approx(tokens / row["time/step"]) and 0.1 < row["perf/memory_gb"] < 100
    events = EventAccumulator(str(scored / "tensorboard")).Reload()
    assert "    lora_rank: 4\n" in events.Tensors("options/text_summary")[0].tensor_proto.string_val[0].decode()
    assert events.PluginTagToContent("hparams")


def test_the_best_checkpoint_is_kept_benched_and_exported(scored, llama, tmp_path, capsys):
    out = shutil.copytree(scored, tmp_path / "run")
    best = max(metrics(out), key=lambda row: row["eval/arithmetic/reward/mean@4"])
    assert json.loads((out / "best_ckpt/resume.json").read_text())["step"] == best["step"] < 5
    own = lines(out / f"evaluations/step{best['step']}.jsonl")
    for name in ("best", best["step"], out / "best_ckpt"):
        command(f"--mode bench --save_path {out} --checkpoint {name}")
        assert metrics(out)[6:] == [metrics(out)[-1]]
        assert metrics(out)[-1]["bench/arithmetic/reward/mean@4"] == best["eval/arithmetic/reward/mean@4"]
    assert lines(out / f"evaluations/bench_step{best['step']}.jsonl") == own
    command(f"--mode export --save_path {out} --checkpoint best")
    found = plain_logprobs(plain_model(out / "merged"), own[0])
    torch.testing.assert_close(found, torch.tensor(own[0]["logprobs"]), rtol=1e-4, atol=1e-4)
    for more, message in [
        ("--checkpoint 77", f"no such step.* {best['step']}, 3, 5"),
        (f"--checkpoint {tmp_path}/nowhere", "no such folder"),
        (f"--checkpoint {llama}", "not a checkpoint of this recipe"),
        (f"--pretrain {tiny.build('llama', tmp_path / 'other', seed=1)}", "has other weights"),
    ]:
        with pytest.raises(RunError, match=message):
            command(f"--mode export --save_path {out} {more}")


def test_bench_lists_what_training_fixed_and_broke(llama, tmp_path, capsys):
    out = run(llama, tmp_path, "--max_steps 1 --max_samples 3 --actor_learning_rate 0.1")
    command(f"--mode bench --save_path {out} --max_eval_samples 12")
    before, after = (lines(out / f"evaluations/bench_step{step}.jsonl") for step in (0, 1))
    pairs = sorted(zip(before, after, strict=True), key=lambda pair: pair[1]["reward"] - pair[0]["reward"])
    rose, fell = (sum(sign * (new["reward"] - old["reward"]) > 0 for old, new in pairs) for sign in (1, -1))
    printed = capsys.readouterr().out
    assert f"arithmetic/reward rose on {rose} of 12 problems, and fell on {fell}." in printed
    for kind, count, (old, new) in (("Fixed", rose, pairs[-1]), ("Broken", fell, pairs[0])):
        problem, was, now = printed.partition(f"\n{kind}: ")[2].split("\n")[:3]
        assert problem.split("'")[1] in old["prompt"] and printed.count(f"\n{kind}: ") == min(count, 3)
        assert was == f"  before {old['reward']:.2f}  {old['response']!r}"
        assert now == f"  after  {new['reward']:.2f}  {new['response']!r}"


def test_save_best_needs_an_evaluation(llama, tmp_path):
    with pytest.raises(RunError, match="--save_best needs"):
        run(llama, tmp_path, "--save_best")


def test_bench_scores_a_model_that_has_no_run_and_stops_where_told(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "_CHUNK", 4)
    command(f"--mode bench --pretrain {llama} --dtype fp32 --max_eval_samples 6 --eval_n_samples 4 --stop A B C D E")
    printed = capsys.readouterr().out
    assert "at step 0: 4/6" in printed and printed.splitlines()[-1].startswith("base ")
    [file] = tmp_path.glob("runs/*/evaluations/step0.jsonl")
    texts = [reply["response"] for reply in lines(file)]
    assert len(texts) == 24 and any(text.endswith(tuple("ABCDE")) for text in texts)
    assert not any(letter in text[:-1] for text in texts for letter in "ABCDE")


def test_a_teacher_alone_needs_no_answers_and_its_kl_is_measured_on_sampled_replies(llama, tmp_path):
    teacher = tiny.build("llama", tmp_path / "teacher", seed=1)
    data = write_lines(tmp_path / "rows.jsonl", [{"question": f"q{number}"} for number in range(8)])
    line = (
        f"--pretrain {llama} --teacher {teacher} --prompt_data {data} --eval_holdout 4 --dtype fp32 --lora_rank 4 "
        "--temperature 0.7 --generate_max_len 8 --max_steps 1 --save_best"
    )
    rows = {}
    for n in (1, 2):
        command(f"{line} --save_path {tmp_path}/run{n} --eval_n_samples {n}")
        rows[n] = metrics(tmp_path / f"run{n}")[0]
        [tag] = (tag for tag in rows[n] if "@" in tag)
        assert tag.endswith(f"/teacher_kl/mean@{n}") and rows[n][tag] == rows[n]["actor/teacher_kl"]
    plain = plain_model(teacher)
    sampled = lines(tmp_path / "run2/evaluations/step0.jsonl")
    gaps = [(torch.tensor(reply["logprobs"]) - plain_logprobs(plain, reply, 0.7)).mean().item() for reply in sampled]
    assert rows[2]["actor/teacher_kl"] == pytest.approx(fmean(gaps), abs=1e-4)
    assert rows[1]["actor/teacher_kl"] == pytest.approx(fmean(gaps[::2]), abs=1e-4)  # the first of each problem's two
    assert (tmp_path / "run1/best_ckpt").exists()


FALLS = """
def score(completions, trainer_state, **rest):
    good = (trainer_state.global_step == 0) == FALLS
    return [{"score": good + len(text) % 3 / 100, "truncated": 7.0} for text in completions]
"""


@pytest.mark.parametrize("falls", [True, False])
def test_a_run_that_got_worse_ends_by_saying_so_and_a_part_may_have_a_facts_name(llama, tmp_path, capsys, falls):
    (tmp_path / "r.py").write_text(f"FALLS = {falls}{FALLS}")
    out = run(llama, tmp_path, f"--rewards {tmp_path}/r.py:score --max_steps 1 --eval_steps 1 --max_eval_samples 4")
    last = capsys.readouterr().out.splitlines()[-1]
    assert bool(re.match(r"Warning: the held-out arithmetic/reward fell from 1\.0.* at step 0 to 0\.0", last)) == falls
    row = metrics(out)[-1]
    assert row["eval/arithmetic/score/truncated/mean@1"] == 7 and row["eval/arithmetic/truncated"] <= 1


def test_the_reward_environment_needs_one(llama, tmp_path):
    with pytest.raises(RunError, match="--rewards environment needs an --environment"):
        run(llama, tmp_path, "--rewards environment")
