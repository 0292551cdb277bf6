import json
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, adapter, assert_close, flags, lines, on_two_ranks, replies, run, write_lines

import prompts
import train_colocate
from lora_grpo.errors import RunError
from lora_grpo.records import Group, Prompt, Reply
from options import Options

EASY, MIDDLING, HOPELESS = 0.995, 0.5, 0.0  # the chance that a reply is right


def order_of(*sizes, saved=None, **more):
    """Of sources with so many rows. Row numbers have gaps, as they do where rows were dropped."""
    numbers = iter(range(0, 10**7, 2))
    by_source = [[next(numbers) for _ in range(size)] for size in sizes]
    train = SimpleNamespace(indices_by_source=by_source, indices=[row for rows in by_source for row in rows])
    more = {"curriculum": True, "max_steps": 1, "prompt_data": ",".join("abc"[: len(sizes)])} | more
    return prompts.order(train, Options(**more), saved or {})


def group(row, rewards):
    return Group(Prompt(row, "", "", [], [], [], "", {}), [Reply([], [], True, reward=one) for one in rewards])


def play(order, steps, chance, wrong=0, right=1):
    """The groups of some steps of 8 prompts, whose replies are right by `chance(row)`."""
    sampled = []
    for step in steps:
        rng = random.Random(step)
        groups = [
            group(row, [right if rng.random() < chance(row) else wrong for _ in range(8)]) for row in order.take(8)
        ]
        order.record(groups)
        sampled += groups
    return sampled


def rows_of(groups):
    return [one.prompt.index for one in groups]


def mixture(row):
    return (EASY, EASY, MIDDLING, HOPELESS, HOPELESS)[row % 5]


def test_most_groups_teach_where_a_fifth_of_the_rows_can():
    def share(order):
        groups = play(order, range(200), mixture)
        return sum(not one.tied for one in groups) / len(groups)

    assert share(order_of(200, curriculum=False)) < 0.25 and share(order_of(200)) > 0.7


def test_only_the_order_of_rewards_matters():
    wanted = rows_of(play(order_of(50), range(40), mixture))
    for wrong, right in ((-1e9, -1e9 + 1), (1e-12, 2e-12), (-3.5, 700)):
        assert rows_of(play(order_of(50), range(40), mixture, wrong, right)) == wanted


def test_the_first_epoch_is_the_plain_one():
    assert rows_of(play(order_of(200), range(25), mixture)) == order_of(200, curriculum=False).take(200)


def test_a_row_that_was_too_hard_is_tried_again_and_then_comes_as_often_as_any():
    def half(row):
        return MIDDLING if row < 40 else HOPELESS

    order = order_of(40)  # an epoch is 5 steps
    play(order, range(500), half)
    meanwhile = Counter(rows_of(play(order, range(500, 530), half)))
    assert len(meanwhile) == 40 and meanwhile[0] > 4 * meanwhile[40]
    play(order, range(530, 590), lambda row: MIDDLING)
    after = Counter(rows_of(play(order, range(590, 690), lambda row: MIDDLING)))
    assert min(after[row] for row in range(40, 80, 2)) >= 12  # an even share is 20


def test_a_group_whose_replies_failed_changes_nothing():
    order = order_of(10)
    play(order, range(3), mixture)
    before = order.state()
    order.record([group(0, [None] * 8), group(2, [None, 0.0])])
    assert order.state() == before


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.booleans())
def test_a_saved_state_goes_on_alike_with_a_batch_in_flight(batches, has_shares):
    more = {"prompt_data_probs": "3,1"} if has_shares else {}
    unbroken, in_flight = order_of(3, 17, **more), []
    for count in batches:
        resumed = order_of(3, 17, saved=json.loads(json.dumps(unbroken.state(), allow_nan=False)), **more)
        batch = unbroken.take(count)
        assert resumed.take(count) == batch
        for order in (unbroken, resumed):
            order.record([group(row, [0, row % 3]) for row in in_flight])
        assert resumed.state() == unbroken.state()
        in_flight = batch


def test_sources_keep_their_shares_whatever_they_score():
    order = order_of(2, 30, 8, prompt_data_probs="1,1,0")
    drawn = rows_of(play(order, range(50), lambda row: EASY if row < 4 else MIDDLING))
    assert sum(row < 4 for row in drawn) == 200 and len(drawn) == 400 and max(drawn) < 64


def test_an_epoch_is_as_many_draws_as_there_are_rows_and_a_batch_repeats_none():
    order, batches = order_of(21, num_episodes=2), []
    while batch := rows_of(play(order, [len(batches)], mixture)):
        batches.append(batch)
    assert [len(set(batch)) for batch in batches] == [8, 8, 5] * 2


@pytest.mark.parametrize("shares", ["", "1,1"])
def test_a_run_that_began_without_it_goes_on_with_the_rows_that_it_has_not_seen(shares):
    plain = order_of(25, 25, curriculum=False, prompt_data_probs=shares)
    plain.take(16)
    assert set(order_of(25, 25, saved=plain.state(), prompt_data_probs=shares).take(20)) == set(plain.take(20))


@pytest.fixture
def task(tmp_path):
    """Rows 0 to 2 teach, and the other nine are always tied."""
    rows = [{"question": f"q{number}", "tied": number >= 3} for number in range(12)]
    held_out = write_lines(tmp_path / "test.jsonl", [{"question": f"t{n}", "tied": n >= 1} for n in range(4)])
    return f"--prompt_data {write_lines(tmp_path / 'train.jsonl', rows)} --eval_data {held_out} --generate_max_len 3"


def drawn(out, steps):
    return [list(dict.fromkeys(reply["prompt_index"] for reply in replies(out, step))) for step in steps]


def assert_favours_the_rows_that_teach(out):
    late = [row for batch in drawn(out, range(7, 11)) for row in batch]
    assert len(late) == 12 and sum(row < 3 for row in late) >= 6  # the plain order has 3


def test_a_resumed_run_equals_an_unbroken_one_and_evaluates_every_row_once(llama, tmp_path, task):
    whole = run(llama, tmp_path / "whole", f"{task} --curriculum --max_steps 10 --eval_steps 10")
    assert_favours_the_rows_that_teach(whole)
    assert [reply["prompt_index"] for reply in lines(whole / "evaluations/step10.jsonl")] == [0, 1, 2, 3]
    run(llama, tmp_path / "parts", f"{task} --curriculum --max_steps 5")
    parts = run(llama, tmp_path / "parts", f"{task} --max_steps 10 --load_checkpoint")
    assert drawn(parts, range(1, 11)) == drawn(whole, range(1, 11))
    assert_close(adapter(parts), adapter(whole), 0)


def test_the_report_does_not_take_its_training_reward_for_progress(llama, tmp_path, task, capsys):
    train_colocate.report(Options(save_path=str(run(llama, tmp_path / "run", f"{task} --curriculum --max_steps 2"))))
    assert "Training reward is not summed up" in capsys.readouterr().out


def test_a_checkpoint_without_its_state_resumes_with_it(llama, tmp_path, task):
    out = run(llama, tmp_path / "run", f"{task} --max_steps 1")
    assert set(json.loads((out / "final_ckpt/resume.json").read_text())["data"]) == {"taken", "queued", "ordering"}
    assert_favours_the_rows_that_teach(run(llama, out, f"{task} --curriculum --max_steps 10 --load_checkpoint"))


def test_it_follows_an_agents_rewards(llama, tmp_path, task):
    (tmp_path / "my_agent.py").write_text(
        "import zlib\nfrom openai import OpenAI, DefaultHttpxClient\nshared = DefaultHttpxClient()\n"
        "def play(row, messages, base_url, api_key):\n"
        "    client = OpenAI(base_url=base_url, api_key=api_key, http_client=shared)\n"
        "    text = client.chat.completions.create(model='policy', messages=messages).choices[0].message.content\n"
        "    return -40 if row['tied'] else -zlib.crc32(str(text).encode())\n"
    )
    more = f"--agent {tmp_path}/my_agent.py:play --rewards agent --curriculum --max_steps 10"
    assert_favours_the_rows_that_teach(run(llama, tmp_path / "run", f"{task} {more}"))


@pytest.mark.slow
def test_two_ranks_that_sample_ahead_draw_what_one_does_and_resume_from_it(llama, tmp_path, task):
    more = f"{task} --curriculum --max_staleness 1 --max_steps 10"
    one = run(llama, tmp_path / "one", more)
    assert_favours_the_rows_that_teach(one)
    resumed = f"{more} --load_checkpoint --ckpt_path {tmp_path}/resumed"
    shutil.copytree(one / "global_step5_lora", tmp_path / "resumed/global_step5_lora")
    jobs = {"two": flags(llama, tmp_path / "two", more), "resumed": flags(llama, tmp_path / "resumed", resumed)}
    assert "after step 5" in on_two_ranks(tmp_path, jobs)
    assert drawn(tmp_path / "two", range(1, 11)) == drawn(one, range(1, 11))
    assert drawn(tmp_path / "resumed", range(6, 11)) == drawn(one, range(6, 11))


def test_a_run_of_one_epoch_is_told_that_it_gains_nothing(capsys):
    Options.given(curriculum=True, prompt_data="some.csv")
    assert "--curriculum has no effect without --num_episodes above 1" in capsys.readouterr().out


def test_it_is_refused_where_rewards_say_nothing_of_a_row(llama, tmp_path):
    with pytest.raises(RunError, match="--curriculum needs --prompt_data"):
        run(llama, tmp_path, f"--curriculum --environment {ROOT}/examples/doors.py:Doors")
    with pytest.raises(RunError, match="drop --curriculum"):
        Options(curriculum=True, teacher="some/model")
