"""The built-in engine's draws, stops and seeds."""

import pytest
import torch
import transformers
from gpu_checks import tiny
from support import plain_model, replies, run, slow_but, worst_gap

from lora_grpo.engines.builtin import engine as builtin
from lora_grpo.engines.builtin import sampler
from lora_grpo.engines.builtin.shared_batch import SharedBatch


@pytest.mark.parametrize(("top_p", "wanted"), [(1.0, [0.5, 0.3, 0.15, 0.05]), (0.7, [0.625, 0.375, 0, 0])])
@pytest.mark.parametrize("make", [sampler.noise, sampler._hashed])
def test_draws_follow_the_distribution_and_report_it_before_the_cut(make, top_p, wanted):
    places, p = [700, 3, 4, 299], torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits = torch.full((8000, 701), -torch.inf)
    logits[:, places] = 0.6 * p.log()
    noise = make([sampler.RequestRng(0, row) for row in range(8000)], 1, 3 + 256, torch.device("cpu"))
    tokens, logp = sampler.tokens(logits, noise[0], 0.6, top_p)
    assert [(tokens == place).float().mean().item() for place in places] == pytest.approx(wanted, abs=0.02)
    assert logp.exp().tolist() == pytest.approx([p[places.index(token)].item() for token in tokens], rel=1e-5)


@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.999])
def test_the_nucleus_is_that_of_a_full_sort_for_peaked_and_flat_rows(top_p):
    noise = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    p = (noise * torch.tensor([0.1, 2, 4, 9])[:, None]).softmax(-1)
    ordered = p.sort(descending=True).values
    wanted = (ordered.cumsum(1) - ordered < top_p).sum(1)
    assert torch.equal((p >= sampler._least_in_nucleus(p, top_p)).sum(1), wanted)


def test_a_stop_string_ends_a_reply_with_the_token_that_completes_it(llama, tmp_path):
    more = "--max_steps 1 --rollout_batch_size 12"
    free = replies(run(llama, tmp_path / "free", more), 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    pairs = [tokenizer.decode(reply["response_ids"][1:3]) for reply in free if len(reply["response_ids"]) > 4]
    stop = next(pair for pair in pairs if pair.isascii() and pair.isalnum())
    stopped = replies(run(llama, tmp_path / "stopped", f"{more} --stop never {stop}"), 1)
    for whole, reply in zip(free, stopped, strict=True):
        ids = whole["response_ids"]
        end = next((n for n in range(len(ids)) if stop in tokenizer.decode(ids[:n])), len(ids))
        assert reply["response_ids"] == ids[:end] and reply["finished"] == (end < len(ids) or whole["finished"])
    assert free != stopped


@pytest.mark.parametrize("family", slow_but(["gemma2"], ["gemma2", "qwen3_5"]))
def test_waiting_prompts_refill_the_batch_and_change_no_reply(model, family, tmp_path, monkeypatch):
    more = "--max_steps 1 --rollout_batch_size 9 --n_samples_per_prompt 2 --generate_max_len 40"
    together = replies(run(model(family), tmp_path / "together", more), 1)
    read, running = SharedBatch.read, []
    monkeypatch.setattr(builtin, "_CPU_ROWS", 6)
    monkeypatch.setattr(SharedBatch, "read", lambda batch, *new: running.append(len(batch._held)) or read(batch, *new))
    refilled = replies(run(model(family), tmp_path / "refilled", more), 1)
    assert max(running) > 0 and [r["response_ids"] for r in refilled] == [r["response_ids"] for r in together]
    assert worst_gap(plain_model(model(family)), refilled) < 1e-4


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
