"""Count the GPU memory of a run on one card, with no GPU: python scripts/count_memory.py [ROW ...]

The planner chooses the savings for the card. The real trainer, FSDP2 and the built-in engine then go through two
steps on tensors that have shapes and no values. The engine makes its whole store, reads the prompts and decodes a few
tokens. The rows are those of "What fits" in docs/memory.md, from 0.
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gpu_checks import counting, inputs

import engine
import fsdp
import grpo
import lora
import packing
from lora_grpo.addons import four_bits
from lora_grpo.model import loading
from lora_grpo.records import Group, Prompt, Reply, Request, Sampling
from lora_grpo.runtime import memory
from lora_grpo.runtime.memory_estimate import MemoryEstimate, Sizes
from options import Options
from policy import describe, load_policy, lora_settings
from sync import Sync
from trainer import Trainer

_PROMPT = 256  # tokens
_FLAGS = f"--dtype bf16 --engine_type builtin --sync_method adapter --rollout_batch_size 2 --prompt_max_len {_PROMPT}"
_HOST_BYTES = 64e9
_QWEN = {  # Qwen2.5's layers, width, MLP width, heads, key heads and vocabulary, and whether the head is tied
    "3B": (36, 2048, 11008, 16, 2, 151936, True),
    "7B": (28, 3584, 18944, 28, 4, 152064, False),
    "14B": (48, 5120, 13824, 40, 8, 152064, False),
    "32B": (64, 5120, 27648, 40, 8, 152064, False),
}
_KEYS = """num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size
    tie_word_embeddings"""


@dataclass
class Row:
    gigabytes: float
    model: str
    flags: str


ROWS = [
    Row(15, "3B", "--dtype fp16 --generate_max_len 2000"),  # a T4, which has no FlashAttention
    Row(15, "7B", "--dtype fp16 --load_in_4bit --generate_max_len 2000"),
    Row(23, "7B", "--generate_max_len 2000"),
    Row(23, "7B", "--load_in_4bit --generate_max_len 32000 --n_samples_per_prompt 4"),
    Row(23, "14B", "--load_in_4bit --generate_max_len 2000"),
    Row(78, "32B", "--generate_max_len 4000 --lora_rank 32"),
    Row(78, "32B", "--load_in_4bit --generate_max_len 16000"),
    Row(78, "7B", "--generate_max_len 8192 --rollout_batch_size 32"),
]


class _Weightless(loading.Base):
    def weights(self) -> Any:
        return self.skeleton().to("meta")


def count(row: Row, folder: Path, layers: int | None = None) -> dict[str, tuple[float, float]]:
    """The counted and the estimated bytes of each phase; and the rows that are decoded at once, of the step's."""
    opts = Options.parse(["--pretrain", str(inputs.model("qwen2", folder)), *_FLAGS.split(), *row.flags.split()])
    shapes: dict[str, Any] = dict(zip(_KEYS.split(), _QWEN[row.model], strict=True))
    config = transformers.Qwen2Config(**shapes | ({"num_hidden_layers": layers} if layers else {}))
    base = _Weightless(**vars(replace(describe(opts), config=config, four_bits=None)))
    base.four_bits = four_bits.settings(base.skeleton()) if opts.load_in_4bit else None
    skeleton, settings, room = base.skeleton(), lora_settings(opts), row.gigabytes * 1e9
    adapted, has_flash = lora.targets(skeleton, settings), opts.dtype == "bf16"
    sizes = Sizes.of(base, skeleton, lora.blocks(skeleton), adapted, settings.rank)
    estimate = memory.fitted(MemoryEstimate(sizes, opts, _PROMPT, 1, room, True, has_flash), room, _HOST_BYTES)
    opts, tally = estimate.opts, counting.Tally()

    with counting.as_rank_0_on_a_gpu(tally, 1, room, (8, 0) if has_flash else (7, 5)):
        policy = load_policy(base, settings, opts)
        trainer = Trainer(policy, opts)
        sampler = engine.start(base, skeleton, adapted, opts, memory.cache_bytes(estimate))
        sync = Sync(policy, settings, sampler, opts)
        for weight in policy.model.parameters():
            tally.memory.see(fsdp.local(weight).untyped_storage())

        def train(length: int) -> None:
            updates = packing.plan([_group(opts, length, estimate.pass_tokens())], base, opts)
            trainer.train(updates, grpo.pass_loss, 1, opts.actor_learning_rate)
            sync.after_training(1)

        with tally:
            train(1)  # which makes AdamW's moments
            tally.memory.take_peak()
            rows = _sample(sampler, base, opts)
            sampling = tally.memory.take_peak()
            train(opts.generate_max_len)
    spare = max(0, memory.cache_bytes(estimate) - estimate.group_cache())  # which the engine may take for more groups
    return {
        "training": (tally.memory.take_peak(), estimate.training()),
        "sampling": (sampling, estimate.sampling() + spare),
        "rows": (rows, opts.rollout_batch_size * opts.n_samples_per_prompt),
    }


def _sample(sampler: Any, base: loading.Base, opts: Options) -> int:
    """A step's requests, of which each reply ends at its second token: the host reads every token as 1."""
    prompts = [[number] * _PROMPT for number in range(opts.rollout_batch_size)]
    requests = [Request(Prompt(0, "", "", ids, ids, [], "", {}), 0) for ids in prompts]
    sampling = Sampling(opts.n_samples_per_prompt, opts.generate_max_len, stop_texts=(base.tokenizer.decode([1, 1]),))
    sampler.submit(requests, sampling)
    for request in requests:
        request.replies.result()
    return sampler._sampler._gpu_capacity(requests, sampling).rows


def _group(opts: Options, length: int, pass_tokens: int) -> Group:
    """With enough replies for two full passes: the second has the first's gradient beside it."""
    ids, count = [1] * _PROMPT, min(opts.n_samples_per_prompt, 2 * ((pass_tokens - _PROMPT) // length))
    replies = [Reply([1] * length, [0.0] * length, True, reward=number) for number in range(count)]
    group = Group(Prompt(0, "", "", ids, ids, [], "", {}), replies)
    grpo.assign_advantages([group], opts)
    return group


def _main(numbers: list[int]) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for row in [ROWS[number] for number in numbers] or ROWS:
            print(f"Qwen2.5-{row.model} {row.flags}, in {row.gigabytes} GB", flush=True)
            found = count(row, Path(folder))
            print("  {} of {} rows are decoded at once".format(*found.pop("rows")))
            for phase, (counted, estimated) in found.items():
                print(f"  {phase}: {counted / 1e9:.1f} GB counted, {estimated / 1e9:.1f} GB estimated", flush=True)


if __name__ == "__main__":
    _main([int(word) for word in sys.argv[1:]])
