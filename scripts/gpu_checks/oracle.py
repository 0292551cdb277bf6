"""Compare what a run wrote with what `plain.py` computes in fp32.

A 16-bit run may be a few times as far from that as plain PEFT in its dtype is, so no limit depends on the model.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from gpu_checks import plain
from lora_grpo import adapters
from lora_grpo.model.loading import DTYPES

_FP32_ERROR = 1e-4
_ROUGH_ERRORS = 3  # times plain PEFT's own
_LEAST_KEPT = 0.9
_REPEAT_ERROR = 0.01  # of what was learned: a GPU adds in no fixed order, and Adam enlarges that in small gradients


class Mismatch(Exception):
    pass


@dataclass
class Run:
    """The folder of a finished run."""

    folder: Path

    def __post_init__(self) -> None:
        self.options = json.loads((self.folder / "options.json").read_text())
        self.dtype = DTYPES[self.options["dtype"]]

    def replies(self, step: int) -> list[plain.Row]:
        return plain.lines(self.folder / "trajectories" / f"step{step}.jsonl")

    def adapter(self, checkpoint: str = "final_ckpt") -> Tensor:
        return _flat(load_file(self.folder / checkpoint / "adapter_model.safetensors"))

    def model(self, checkpoint: str = "", dtype: torch.dtype = torch.float32) -> Any:
        adapter = self.folder / checkpoint if checkpoint else None
        return plain.model(self.options["pretrain"], adapter, dtype, self.options["load_in_4bit"])

    def logprobs(self, model: Any, reply: plain.Row) -> Tensor:
        return plain.logprobs(model, reply, self.options["temperature"], self._pixels(reply))

    def _pixels(self, reply: plain.Row) -> dict[str, Any]:
        data = Path(self.options["prompt_data"])
        names = plain.lines(data)[reply["prompt_index"]].get("images")
        if not names:
            return {}
        processor = transformers.AutoProcessor.from_pretrained(self.options["pretrain"])
        images = [Image.open(data.with_name(name)) for name in names]
        return dict(processor(text=[reply["prompt"]], images=[images], add_special_tokens=False, return_tensors="pt"))


def gradient(run: Run) -> str:
    """The run made one unclipped update at a rate of 0, so Adam's first moment is a tenth of its gradient."""
    stored = load_file(run.folder / "final_ckpt/resume.safetensors")
    moments = {name.removeprefix("exp_avg/"): value for name, value in stored.items() if name.startswith("exp_avg/")}
    logp, grad = _textbook(run, torch.float32)
    logp_limit = grad_limit = _FP32_ERROR
    if run.dtype != torch.float32:
        rough_logp, rough_grad = _textbook(run, run.dtype)
        logp_limit, grad_limit = _ROUGH_ERRORS * _gap(rough_logp, logp), _ROUGH_ERRORS * _error(rough_grad, grad)
    trainers_gap = plain.lines(run.folder / "metrics.jsonl")[-1]["sync/logprob_gap"]
    figures = [
        _within("log-probs", _gap(plain.reported(run.replies(1)), logp), logp_limit),
        _within("engine to trainer", trainers_gap, 2 * logp_limit),
        _within("gradient", _error(10 * _flat(moments), grad), grad_limit),
    ]
    return ", ".join(figures)


def episodes(run: Run) -> str:
    if not any(0 in reply["mask"] for reply in run.replies(1)):
        raise Mismatch("no episode had a second turn")
    return gradient(run)


def long_replies(run: Run) -> str:
    if min(len(reply["response_ids"]) for reply in run.replies(1)) < run.options["generate_max_len"]:
        raise Mismatch("a reply stopped short of its full length")
    return gradient(run)


def kept(run: Run) -> str:
    """Steps far below the spacing of bf16 numbers still reach the engine."""
    least = min(line["sync/kept"] for line in plain.lines(run.folder / "metrics.jsonl") if "sync/kept" in line)
    if not least > _LEAST_KEPT:
        raise Mismatch(f"a merge kept only {least:.2f} of the adapter's change")
    return f"sync/kept {least:.2f}"


@torch.no_grad()
def follows(run: Run) -> str:
    """The last step's replies come from the version that they name, and clearly not from the base."""
    replies = run.replies(run.options["max_steps"])
    checkpoint = f"global_step{replies[0]['weight_version']}_lora"

    def logprobs(model: Any) -> Tensor:
        return torch.cat([plain.written(reply, run.logprobs(model, reply)) for reply in replies])

    logp, limit = logprobs(run.model(checkpoint)), _FP32_ERROR
    if run.dtype != torch.float32:
        limit = _ROUGH_ERRORS * _gap(logprobs(run.model(checkpoint, run.dtype)), logp)
    moved = _gap(logprobs(run.model()), logp)
    if moved < 2 * limit:
        raise Mismatch(f"the adapter moved the log-probs by only {moved:.1e}, too little to show a sync")
    return f"{_within('log-probs', _gap(plain.reported(replies), logp), limit)}; the base is {moved:.1e} away"


def same_adapter(run: Run, other: Run) -> str:
    learned = run.adapter() - run.adapter("global_step1_lora")
    return _within("adapter", ((other.adapter() - run.adapter()).norm() / learned.norm()).item(), _REPEAT_ERROR)


def _textbook(run: Run, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The first step's log-probs and gradient."""
    policy, path = run.model("final_ckpt", dtype), run.options["teacher"]
    teacher = partial(run.logprobs, plain.model(path, dtype=dtype)) if path else None
    logp = plain.textbook_backward(run.replies(1), partial(run.logprobs, policy), teacher)
    grads = {name: weight.grad for name, weight in policy.named_parameters() if weight.requires_grad}
    return logp, _flat(adapters.from_peft(grads))


def _flat(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])


def _gap(found: Tensor, wanted: Tensor) -> float:
    return (found - wanted).abs().mean().item()


def _error(found: Tensor, wanted: Tensor) -> float:
    return ((found - wanted).norm() / wanted.norm()).item()


def _within(what: str, error: float, limit: float) -> str:
    if not error <= limit:
        raise Mismatch(f"{what}: off by {error:.1e}, and rounding explains {limit:.1e}")
    return f"{what} {error:.0e}"
