"""The built-in engine's draws, stops and seeds."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from support import replies, run

from _lora_grpo.builtin import draw
from engine import Sampling


@pytest.mark.parametrize(("top_p", "wanted"), [(1.0, [0.5, 0.3, 0.15, 0.05]), (0.7, [0.625, 0.375, 0, 0])])
def test_draws_follow_the_distribution_and_report_it_before_the_cut(top_p, wanted):
    places, p = [700, 3, 4, 299], torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits = torch.full((8000, 701), -torch.inf)
    logits[:, places] = 0.6 * p.log()
    generators = [np.random.default_rng(row) for row in range(8000)]
    tokens, logp = draw.tokens(logits, generators, Sampling(1, 1, 0.6, top_p))
    assert [(tokens == place).float().mean().item() for place in places] == pytest.approx(wanted, abs=0.02)
    assert logp.exp().tolist() == pytest.approx([p[places.index(token)].item() for token in tokens], rel=1e-5)


def test_replies_end_at_any_stop_id_and_keep_the_sampled_tokens(llama, tmp_path):
    found = replies(run(llama, tmp_path, "--max_steps 1 --generate_max_len 4 --rollout_batch_size 40"), 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for reply in found:
        *body, last = reply["response_ids"]
        assert not set(body) & set(tiny.STOP_IDS) and reply["finished"] == (last in tiny.STOP_IDS)
        assert len(reply["logprobs"]) == len(body) + 1 and (reply["finished"] or len(body) == 3)
        assert reply["prompt_ids"].count(tiny.BOS) == 1
    assert {(len(reply["logprobs"]), reply["finished"]) for reply in found} >= {(1, True), (4, True), (4, False)}
    assert len({reply["response_ids"][-1] for reply in found if reply["finished"]}) > 2
    cut = [reply for reply in found if not reply["finished"]]
    assert any(tokenizer.encode(r["response"], add_special_tokens=False) != r["response_ids"] for r in cut)


def test_a_reply_does_not_depend_on_the_batch_around_it(llama, tmp_path):
    few = replies(run(llama, tmp_path / "few", "--max_steps 1 --n_samples_per_prompt 2"), 1)
    many = replies(run(llama, tmp_path / "many", "--max_steps 1 --rollout_batch_size 20"), 1)
    assert [r["response_ids"] for r in few] == [r["response_ids"] for i, r in enumerate(many[:12]) if i % 4 < 2]


def test_ignore_eos_samples_to_full_length(llama, tmp_path):
    assert {len(r["response_ids"]) for r in replies(run(llama, tmp_path, "--max_steps 1 --ignore_eos"), 1)} == {12}
