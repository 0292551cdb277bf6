"""The plan: every reply once, passes that fit, shared prefixes kept together, and whole groups where asked for."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ONE_GRADIENT, run
from test_models import long_beginnings

import packing
from lora_grpo import ranks
from lora_grpo.errors import RunError
from lora_grpo.model import prefix_sharing
from lora_grpo.records import Group, Prompt, Reply
from options import Options

BASE = SimpleNamespace(fallback_reason="", image_token=None)


def group(ids, lengths, advantage=1.0):
    replies = [Reply([1] * n, [0.0] * n, True, token_advantages=[advantage] * n) for n in lengths]
    return Group(Prompt(0, "", "", ids, ids, [], "", {}), replies)


def plan(groups, rank, size, whole_groups=False, base=BASE, **options):
    opts = Options(rollout_batch_size=1, n_samples_per_prompt=sum(len(g.replies) for g in groups), **options)
    with patch.object(ranks, "rank", lambda: rank), patch.object(ranks, "size", lambda: size):
        return packing.plan(groups, base, opts, whole_groups)


PROMPTS = st.lists(st.sampled_from([[1] * 16, [2] * 16, [3] * 5]), min_size=1, max_size=4).map(lambda x: sum(x, []))
GROUPS = st.lists(st.builds(group, PROMPTS, st.lists(st.integers(1, 30), min_size=2, max_size=5)), min_size=1)


@given(GROUPS, st.integers(1, 4), st.integers(20, 300), st.integers(1, 9))
def test_every_reply_is_planned_once_behind_its_own_prompt_in_a_pass_that_fits(groups, size, tokens, replies):
    limits = {"micro_train_tokens": tokens, "micro_train_batch_size": replies}
    by_rank = [plan(groups, rank, size, **limits)[0] for rank in range(size)]
    wanted = [g.prompt.ids + reply.ids[:-1] for g in groups for reply in g.replies]
    found = []
    for batch in (batch for passes in by_rank for batch in passes if not batch.is_filler):
        assert len(batch.replies) <= replies
        assert len(batch.replies) == 1 or sum(len(segment.ids) for segment in batch.segments) <= tokens
        found += zip(batch.numbers, (sum((s.ids for s in last.lineage()), []) for last in batch.reply_segments))  # noqa: B905
    assert sorted(found) == list(enumerate(wanted)) and len({len(passes) for passes in by_rank}) == 1


def test_prompts_that_begin_alike_meet_in_one_pass():
    groups = [group([number % 2] * 160 + [number], [3, 3]) for number in range(6)]
    (passes,) = plan(groups, 0, 1, micro_train_tokens=200)
    assert [sum(len(segment.ids) for segment in batch.segments) for batch in passes] == [160 + 3 * (1 + 2 + 2)] * 2


def test_a_reply_skips_the_trainer_by_its_gradient_and_still_counts_in_the_mean():
    groups = [group([1], [2, 2]), group([2], [3, 3], advantage=0.0)]
    groups[1].replies[1].token_advantages[2] = 0.5
    ((batch,),) = plan(groups, 0, 1)
    assert batch.numbers == [0, 1, 3] and batch.weight.tolist() == pytest.approx([0.1] * 7)
    assert batch.advantage.tolist() == [1, 1, 1, 1, 0, 0, 0.5]


def with_branches(first, other):
    """The replies of `other` become branches of those of `first`, under a prompt of their own."""
    for reply, branch in zip(first.replies, other.replies, strict=False):
        reply.branches = [(other.prompt, branch)]
    return first


@given(GROUPS, GROUPS, st.integers(1, 4), st.integers(20, 300), st.integers(1, 9))
def test_a_whole_group_is_in_one_pass_with_its_branches(groups, others, size, tokens, replies):
    for first, other in zip(groups, others, strict=False):
        with_branches(first, other)
    limits = {"micro_train_tokens": tokens, "micro_train_batch_size": replies}
    by_rank = [plan(groups, rank, size, whole_groups=True, **limits)[0] for rank in range(size)]
    found = []
    for batch in (batch for passes in by_rank for batch in passes):
        found += [id(reply) for whole in batch.whole_groups for reply in whole.replies]
        for whole in batch.whole_groups:
            assert any(whole.prompt is given.prompt and whole.replies == given.replies for given in groups)
            for reply in whole.replies:
                assert batch.sum_over(reply, torch.ones(sum(batch.lengths))) == reply.episode_length
        if len(batch.whole_groups) > 1:
            assert len(batch.replies) <= replies and sum(len(segment.ids) for segment in batch.segments) <= tokens
    assert sorted(found) == sorted(id(reply) for given in groups for reply in given.replies)
    assert len({len(passes) for passes in by_rank}) == 1


def test_a_whole_group_keeps_its_replies_without_a_gradient_but_not_those_that_failed():
    groups = [group([1], [2, 3, 4]), group([2], [2, 2, 2], advantage=0.0)]
    groups[0].replies[0].token_advantages = [0.0, 0.0]
    groups[0].replies[1].fail("its reward raised")
    ((batch,),) = plan(groups, 0, 1, whole_groups=True)
    assert [[reply.length for reply in whole.replies] for whole in batch.whole_groups] == [[2, 4]]


def test_a_group_that_cannot_stay_whole_is_an_error():
    groups = [group([number], [2] * 4) for number in range(3)]
    assert [len(update) for update in plan(groups, 0, 1, whole_groups=True, train_batch_size=4)] == [1, 1, 1]
    for size in (2, 6):
        with pytest.raises(RunError, match=f"--train_batch_size {size} would split a group of 4"):
            plan(groups, 0, 1, whole_groups=True, train_batch_size=size)
    plain = SimpleNamespace(name="lfm2", fallback_reason="it has a convolution", image_token=None)
    with pytest.raises(RunError, match="has 2 prompts, but lfm2 is on the plain path"):
        plan([with_branches(*groups[:2])], 0, 1, whole_groups=True, base=plain)


def test_a_shared_prefix_is_computed_once_in_the_engine_and_once_in_the_trainer(llama, tmp_path, monkeypatch):
    real, computed = prefix_sharing.hidden_states, {False: 0, True: 0}

    def counted(model, images, tree):
        if (tmp_path / "options.json").exists():  # after start-up
            computed[torch.is_grad_enabled()] += tree.size
        return real(model, images, tree)

    monkeypatch.setattr(prefix_sharing, "hidden_states", counted)
    run(llama, tmp_path, f"{ONE_GRADIENT} --prompt_data {long_beginnings(tmp_path)} --generate_max_len 2")
    assert 290 < computed[False] < 420 and 290 < computed[True] < 435  # one prompt after another would be 950
