"""The oracle of the checks and of the tests: plain transformers and PEFT on the CPU, one reply at a time.

A reply is a row of a run's `trajectories/`.
"""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

Row = dict[str, Any]


def lines(file: Path | str) -> list[Row]:
    return [json.loads(line) for line in Path(file).read_text(encoding="utf-8").split("\n") if line]


def model(
    path: Path | str, checkpoint: Path | None = None, dtype: torch.dtype = torch.float32, four_bits: bool = False
) -> Any:
    sees = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    loaded = auto.from_pretrained(path, dtype=dtype, attn_implementation="eager", **_nf4(dtype) if four_bits else {})
    for module in loaded.cpu().modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack it, and multiply in bf16
            module.support_avx512bf16_for_cpu = False
    if checkpoint:
        loaded = peft.PeftModel.from_pretrained(loaded, checkpoint, is_trainable=True, torch_device="cpu")
    return loaded.eval()


def _nf4(dtype: torch.dtype) -> dict[str, Any]:
    """transformers quantises on the GPU if there is one, as a run does."""
    outside_blocks = ["lm_head", r".*(visual|vision|connector|projector|per_layer_model_projection)"]
    how = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=outside_blocks, **how)
    return {"quantization_config": config}


def distributions(model: Any, reply: Row, temperature: float = 1.0, pixels: Any = None) -> Tensor:
    """Log-probs of the whole vocabulary before each token of the reply. `pixels` is the processor's output."""
    ids, start = torch.tensor([reply["prompt_ids"] + reply["response_ids"]]), len(reply["prompt_ids"])
    if pixels:
        assert pixels["input_ids"][0].tolist() == reply["prompt_ids"]
    inputs = dict(pixels or {}) | {"input_ids": ids.clone(), "attention_mask": torch.ones_like(ids)}
    if hasattr(model.config, "vision_config"):
        # transformers would take a sampled image token for a slot, so it meets the reply only as embeddings.
        inputs["input_ids"][0, start:] = 0
    for types in {"mm_token_type_ids", "token_type_ids"} & inputs.keys():
        inputs[types] = torch.nn.functional.pad(inputs[types], (0, ids.shape[1] - start))

    def with_the_reply(embedding: Any, given: tuple[Tensor]) -> Tensor:
        return torch.cat([given[0][:, :start], ids[:, start:]], 1)

    with ExitStack() as hooks:  # Gemma 4 looks a token up twice
        for module in model.get_decoder().modules():
            if getattr(module, "num_embeddings", None) == model.get_input_embeddings().num_embeddings:
                hooks.enter_context(module.register_forward_pre_hook(with_the_reply))
        logits = model(**inputs).logits[0, start - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def logprobs(model: Any, reply: Row, temperature: float = 1.0, pixels: Any = None) -> Tensor:
    """Of each token of the reply, an environment's too."""
    whole = distributions(model, reply, temperature, pixels)
    return whole.gather(1, torch.tensor(reply["response_ids"])[:, None])[:, 0]


def written(reply: Row, values: Any) -> Tensor:
    """Of one value for each token, those at the tokens that the policy wrote."""
    return torch.as_tensor(values)[torch.tensor(reply["mask"], dtype=torch.bool)]


def reported(replies: list[Row]) -> Tensor:
    """The engine's log-probs at those tokens, reply after reply."""
    return torch.cat([written(reply, reply["logprobs"]) for reply in replies])


def textbook_backward(
    replies: list[Row],
    policy: Callable[[Row], Tensor],
    teacher: Callable[[Row], Tensor] | None = None,
    per_reply: bool = False,
) -> Tensor:
    """Add the gradient of minus the mean log-prob, each weighed by its advantage, and give those log-probs.

    The functions give a reply's `logprobs`. The mean is over all written tokens, or first over each reply's.
    """
    found = []
    for reply in replies:
        rewards = [other["reward"] for other in replies if other["prompt_index"] == reply["prompt_index"]]
        advantage = torch.tensor((reply["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6))
        logp = written(reply, policy(reply))
        if teacher:
            advantage = advantage + (written(reply, teacher(reply)) - logp).detach()
        tokens = len(logp) * len(replies) if per_reply else sum(sum(other["mask"]) for other in replies)
        (-(advantage * logp).sum() / tokens).backward()
        found.append(logp.detach())
    return torch.cat(found)
