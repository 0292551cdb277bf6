"""Compare what a run wrote with plain transformers and PEFT: on the CPU, in fp32, one reply at a time.

A bf16 run may be a few times as far from that as plain PEFT in bf16 is, so no limit depends on the model.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import peft
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from lora_grpo import adapters

_FP32_ERROR = 1e-4
_BF16_ERRORS = 3  # times plain PEFT's own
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

    def replies(self, step: int) -> list[dict[str, Any]]:
        return _lines(self.folder / "trajectories" / f"step{step}.jsonl")

    def adapter(self, checkpoint: str = "final_ckpt") -> Tensor:
        return _flat(load_file(self.folder / checkpoint / "adapter_model.safetensors"))

    def plain(self, checkpoint: str = "", dtype: torch.dtype = torch.float32) -> Any:
        base = _load(self.options["pretrain"], dtype)
        if not checkpoint:
            return base
        return peft.PeftModel.from_pretrained(base, self.folder / checkpoint, is_trainable=True, torch_device="cpu")

    def logprobs(self, model: Any, reply: dict[str, Any]) -> Tensor:
        """At the tokens that the policy wrote."""
        ids, start = torch.tensor([reply["prompt_ids"] + reply["response_ids"]]), len(reply["prompt_ids"])
        inputs = self._pixels(reply) | {"input_ids": ids.clone(), "attention_mask": torch.ones_like(ids)}
        # transformers would take a sampled image token for a slot, so it meets those only as embeddings.
        sampled = inputs["input_ids"][0, start:]
        for slot in ("image_token_id", "video_token_id"):
            sampled[sampled == getattr(model.config, slot, -1)] = 0
        for types in {"mm_token_type_ids", "token_type_ids"} & inputs.keys():
            inputs[types] = torch.nn.functional.pad(inputs[types], (0, len(sampled)))
        with model.get_input_embeddings().register_forward_pre_hook(lambda module, given: _restored(given[0], ids)):
            logits = model.eval()(**inputs).logits[0, start - 1 : -1].float()
        logp = (logits / self.options["temperature"]).log_softmax(-1).gather(1, ids[0, start:, None])[:, 0]
        return logp[_mask(reply)]

    def _pixels(self, reply: dict[str, Any]) -> dict[str, Any]:
        data = Path(self.options["prompt_data"])
        names = _lines(data)[reply["prompt_index"]].get("images")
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
    if run.options["dtype"] == "bf16":
        rough_logp, rough_grad = _textbook(run, torch.bfloat16)
        logp_limit, grad_limit = _BF16_ERRORS * _gap(rough_logp, logp), _BF16_ERRORS * _error(rough_grad, grad)
    trainers_gap = _lines(run.folder / "metrics.jsonl")[-1]["sync/logprob_gap"]
    figures = [
        _within("log-probs", _gap(_reported(run.replies(1)), logp), logp_limit),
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
    least = min(line["sync/kept"] for line in _lines(run.folder / "metrics.jsonl") if "sync/kept" in line)
    if not least > _LEAST_KEPT:
        raise Mismatch(f"a merge kept only {least:.2f} of the adapter's change")
    return f"sync/kept {least:.2f}"


@torch.no_grad()
def follows(run: Run) -> str:
    """The last step's replies come from the version that they name, and clearly not from the base."""
    replies = run.replies(run.options["max_steps"])
    checkpoint = f"global_step{replies[0]['weight_version']}_lora"

    def logprobs(model: Any) -> Tensor:
        return torch.cat([run.logprobs(model, reply) for reply in replies])

    logp, limit = logprobs(run.plain(checkpoint)), _FP32_ERROR
    if run.options["dtype"] == "bf16":
        limit = _BF16_ERRORS * _gap(logprobs(run.plain(checkpoint, torch.bfloat16)), logp)
    moved = _gap(logprobs(run.plain()), logp)
    if moved < 2 * limit:
        raise Mismatch(f"the adapter moved the log-probs by only {moved:.1e}, too little to show a sync")
    return f"{_within('log-probs', _gap(_reported(replies), logp), limit)}; the base is {moved:.1e} away"


def same_adapter(run: Run, other: Run) -> str:
    learned = run.adapter() - run.adapter("global_step1_lora")
    return _within("adapter", ((other.adapter() - run.adapter()).norm() / learned.norm()).item(), _REPEAT_ERROR)


def _textbook(run: Run, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The first step's log-probs, and the gradient of minus their mean, each weighed by its advantage."""
    policy, replies = run.plain("final_ckpt", dtype), run.replies(1)
    teacher = _load(run.options["teacher"], dtype) if run.options["teacher"] else None
    tokens = sum(_mask(reply).sum() for reply in replies)
    logps = []
    for reply in replies:
        rewards = [other["reward"] for other in replies if other["prompt_index"] == reply["prompt_index"]]
        advantage = torch.tensor((reply["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6))
        logp = run.logprobs(policy, reply)
        if teacher:
            advantage = advantage + (run.logprobs(teacher, reply) - logp).detach()
        (-(advantage * logp).sum() / tokens).backward()
        logps.append(logp.detach())
    grads = {name: weight.grad for name, weight in policy.named_parameters() if weight.requires_grad}
    return torch.cat(logps), _flat(adapters.from_peft(grads))


def _load(path: str, dtype: torch.dtype) -> Any:
    sees = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return auto.from_pretrained(path, dtype=dtype, attn_implementation="eager")


def _restored(given: Tensor, ids: Tensor) -> Tensor:
    return ids if given.shape == ids.shape else given


def _mask(reply: dict[str, Any]) -> Tensor:
    return torch.tensor(reply["mask"], dtype=torch.bool)


def _reported(replies: list[dict[str, Any]]) -> Tensor:
    return torch.cat([torch.tensor(reply["logprobs"])[_mask(reply)] for reply in replies])


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n") if line]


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
