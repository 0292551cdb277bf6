"""The built-in engine: it runs wherever torch runs.

A prompt is computed once, and all its replies read one copy of its keys and values in one matrix
product. Finished replies leave the batch. A reply's random numbers come from its own generator,
so they depend on neither its neighbours nor the rank that samples it.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import logprobs
import lora
import ranks
from _lora_grpo.layers import matmul
from engine import Group, Reply, Request, Sampling
from errors import RunError
from lora import Adapter
from models import Base
from prompts import Prompt

_BLOCK = 256  # tokens; see `_draw`
_PREFILL_TOKENS = 1024


class BuiltinEngine:
    """See `engine.Engine`. It starts with no weights, and copies only those that it packs for the CPU."""

    servers, external = 1, False

    def __init__(self, base: Base, background: bool = False) -> None:
        self.exact, self._base = base.dtype == torch.float32, base
        self._model = base.skeleton().requires_grad_(False)
        self._live: tuple[Adapter, float] = ({}, 0.0)  # the adapter and scale for new requests
        self._serving = self._live  # and for the batch that is running
        self._worker = ThreadPoolExecutor(1) if background else None
        # Only in these models is it known that nothing but a layer's own forward reads its weight.
        layers = lora.targets(self._model, lora.Settings(targets=("all-linear",))) if base.shares_prompts else []
        self._packed = {f"{layer}.weight" for layer in layers}
        for name, module in self._model.named_modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(ranks.device()))
            if isinstance(module, nn.Linear):
                module.forward = partial(self._linear, name, module)  # type: ignore[method-assign]
        if base.shares_prompts:
            logprobs.share_prompts(self._model)

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        if self._worker:
            self._worker.submit(self._run, requests, sampling, self._live)
        else:
            self._run(requests, sampling, self._live)

    def begin_update(self) -> None:
        if self._worker:
            self._worker.submit(int).result()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        weights = {name: weight.to(ranks.device()) for name, weight in weights.items()}
        weights |= {name: matmul.packed(weights[name]) for name in self._packed & weights.keys()}
        if unknown := self._model.load_state_dict(weights, strict=False, assign=True).unexpected_keys:
            raise RunError(f"the sync is broken: the built-in engine has no weight named {unknown[0]}")

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        save_file({name: weight.to("cpu", copy=True) for name, weight in weights.items()}, file)

    def load_from_disk(self, folder: Path) -> None:
        for file in folder.iterdir():
            self.load_weights({name: weight.clone() for name, weight in load_file(file).items()})

    def end_update(self) -> None:
        pass

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        self._live = ({name: half.to(ranks.device(), copy=True) for name, half in adapter.items()}, scale)

    def discard(self, names: Collection[str]) -> None:
        weights = self._model.state_dict().items()
        gone = {name: torch.empty(w.shape, dtype=w.dtype, device="meta") for name, w in weights if name in names}
        self._model.load_state_dict(gone, strict=False, assign=True)

    def sleep(self) -> None:
        self.discard(dict(self._model.named_parameters(remove_duplicate=False)))

    def wake(self, part: str) -> None:
        pass

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False, cancel_futures=True)

    def _linear(self, name: str, layer: nn.Linear, x: Tensor) -> Tensor:
        rows, (adapter, scale) = x.reshape(-1, x.shape[-1]), self._serving
        output = matmul.linear(rows, layer.weight, layer.bias)
        if (a := adapter.get(f"{name}.lora_A.weight")) is not None:
            output.addmm_(rows @ a.T, adapter[f"{name}.lora_B.weight"].T, alpha=scale)
        return output.view(*x.shape[:-1], -1)

    @torch.inference_mode()
    def _run(self, requests: Sequence[Request], sampling: Sampling, adapter: tuple[Adapter, float]) -> None:
        try:
            self._serving = adapter
            waiting = sorted(requests, key=lambda request: -len(request.prompt.ids))  # like lengths pad least
            while waiting:
                count = self._batch_size(len(waiting[0].prompt.ids), sampling)
                count = -(-len(waiting) // -(-len(waiting) // count))  # even batches, with no small last one
                self._decode(waiting[:count], sampling)
                waiting = waiting[count:]
        except Exception as error:
            for request in requests:
                if not request.replies.done():
                    request.replies.set_exception(error)

    def _batch_size(self, prompt_tokens: int, sampling: Sampling) -> int:
        """How many prompts to decode together: enough rows to use the matrix unit, within a memory budget."""
        if not self._base.shares_prompts:
            return 1
        layers, heads, dim = _cache_shape(self._model)
        each = 2 * layers * heads * dim * self._base.dtype.itemsize * (prompt_tokens + sampling.n * sampling.max_tokens)
        on_gpu = ranks.device().type == "cuda"
        rows, memory = (
            (512, torch.cuda.get_device_properties(ranks.device()).total_memory // 4) if on_gpu else (64, 2**30)
        )
        return max(1, min(rows // sampling.n, memory // each))

    def _decode(self, requests: Sequence[Request], sampling: Sampling) -> None:
        n, prompts = sampling.n, [request.prompt for request in requests]
        batch = (_SharedBatch if self._base.shares_prompts else _PlainBatch)(self._model, self._base, prompts, sampling)
        generators = [np.random.default_rng([request.seed, sample]) for request in requests for sample in range(n)]
        replies = [Reply([], [], False) for _ in generators]
        live = list(range(len(replies)))  # the reply in each row of the batch
        logits = batch.prefill()
        for length in range(1, sampling.max_tokens + 1):
            tokens, logps = _draw(logits, [generators[reply] for reply in live], sampling)
            for number, token, logp in zip(live, tokens.tolist(), logps.tolist(), strict=True):
                replies[number].ids.append(token)
                replies[number].logprobs.append(logp)
                replies[number].finished = token in sampling.stop_ids
            going = [
                row for row, number in enumerate(live) if not replies[number].finished and length < sampling.max_tokens
            ]
            for group in {number // n for number in live} - {live[row] // n for row in going}:
                requests[group].replies.set_result(replies[group * n : (group + 1) * n])
            if not going:
                break
            # The last rows move into the gaps, so that the others' caches stay where they are.
            stays, movers = set(going), iter(row for row in going if row >= len(going))
            keep = [row if row in stays else next(movers) for row in range(len(going))]
            live = [live[row] for row in keep]
            logits = batch.step(tokens[keep], keep)


def _draw(logits: Tensor, generators: list[np.random.Generator], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob.

    An exponential race picks a block of the vocabulary and then a token in it. That takes a few
    hundred random numbers, not one a token, and unlike a cumulative sum it shrugs off rounding.
    """
    logp = (logits.float() / (sampling.temperature or 1)).log_softmax(-1)
    if not sampling.temperature:
        return logp.argmax(-1), logp.amax(-1)
    p = logp.exp()
    if sampling.top_p < 1:
        ordered, order = p.sort(descending=True)
        p.scatter_(1, order, ordered * (ordered.cumsum(-1) - ordered < sampling.top_p))
    blocks = F.pad(p, (0, -p.shape[1] % _BLOCK)).view(len(p), -1, _BLOCK)
    times = np.stack([generator.standard_exponential(blocks.shape[1] + _BLOCK) for generator in generators])
    between, within = torch.from_numpy(times).to(p.device, p.dtype).split([blocks.shape[1], _BLOCK], 1)
    block = (blocks.sum(-1) / between).argmax(-1)
    tokens = block * _BLOCK + (blocks[torch.arange(len(p)), block] / within).argmax(-1)
    return tokens, logp.gather(1, tokens[:, None])[:, 0]


def _cache_shape(model: Any) -> tuple[int, int, int]:
    decoder = model.get_decoder()
    return len(decoder.layers), decoder.config.num_key_value_heads, decoder.layers[0].self_attn.head_dim


class _SharedBatch:
    """Keys and values: one store for each prompt, and one for each live reply."""

    def __init__(self, model: Any, base: Base, prompts: list[Prompt], sampling: Sampling) -> None:
        self._model, self._images, self._prompts, self._n, self._length = model, base.images, prompts, sampling.n, 0
        (layers, heads, dim), device = _cache_shape(model), ranks.device()
        lengths = [len(prompt.ids) for prompt in prompts]
        rows = torch.arange(len(prompts) * sampling.n, device=device)
        self._group, self._sample = rows // sampling.n, rows % sampling.n  # of each row
        like: dict[str, Any] = {"dtype": base.dtype, "device": device}
        self._prompt_kv = torch.zeros(layers, 2, len(prompts), heads, max(lengths), dim, **like)
        self._reply_kv = torch.empty(layers, 2, len(rows), heads, sampling.max_tokens, dim, **like)
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        self._padding = padding.to(device)[:, None, None]  # [prompts, 1, 1, tokens]
        self._next_position = torch.zeros(len(prompts), dtype=torch.long, device=device)

    def prefill(self) -> Tensor:
        count, last = max(1, _PREFILL_TOKENS // self._prompt_kv.shape[4]), []
        for first in range(0, len(self._prompts), count):
            groups = [Group(prompt, []) for prompt in self._prompts[first : first + count]]
            lengths = [len(group.prompt.ids) for group in groups]
            inputs = logprobs.packed_inputs(self._model, self._images, groups)
            attend = partial(self._store_prompts, logprobs.group_attention(groups), first, lengths)
            hidden = self._model.get_decoder()(**inputs, attend=attend).last_hidden_state[0]
            last += [prompt[-1].clone() for prompt in hidden.split(lengths)]
            for group, positions in enumerate(inputs["position_ids"].split(lengths, -1), first):
                self._next_position[group] = positions.max() + 1
        return self._model.get_output_embeddings()(torch.stack(last))[self._group]

    def _store_prompts(self, attend: logprobs.Attend, first: int, lengths: list[int], layer: int, *args: Any) -> Tensor:
        for group, kv in enumerate(torch.cat(args[1:3]).split(lengths, 2), first):
            self._prompt_kv[layer, :, group, :, : kv.shape[2]] = kv
        return attend(layer, *args)

    def step(self, tokens: Tensor, keep: list[int]) -> Tensor:
        """The next logits, after the rows in `keep` have read one more token each."""
        if len(keep) < len(self._group):
            for row, old in enumerate(keep):
                if row != old:
                    self._reply_kv[:, :, row, :, : self._length] = self._reply_kv[:, :, old, :, : self._length]
            self._group, self._sample = self._group[keep], self._sample[keep]
        positions = self._next_position[self._group] + self._length
        self._length += 1
        output = self._model.get_decoder()(
            tokens[None], position_ids=positions[None], use_cache=False, attend=self._attend
        )
        return self._model.get_output_embeddings()(output.last_hidden_state[0])

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        rows, heads, dim = len(self._group), key.shape[1], key.shape[3]
        prompt_k, prompt_v = self._prompt_kv[layer]  # [prompts, key heads, tokens, dim]
        reply_k, reply_v = self._reply_kv[layer, :, :rows, :, : self._length]  # [rows, key heads, tokens, dim]
        reply_k[:, :, -1], reply_v[:, :, -1] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        q = (query[0].transpose(0, 1) * scale).reshape(rows, heads, -1, dim)  # [rows, key heads, queries, dim]
        on_prompt = self._by_row((self._by_prompt(q) @ prompt_k.mT).masked_fill_(self._padding, -torch.inf))
        p = torch.cat([on_prompt, q @ reply_k.mT], -1).softmax(-1)
        on_prompt, on_reply = p.split([prompt_k.shape[2], self._length], -1)
        return (self._by_row(self._by_prompt(on_prompt) @ prompt_v) + on_reply @ reply_v).view(1, rows, -1, dim)

    def _by_prompt(self, x: Tensor) -> Tensor:
        """[rows, heads, queries, any] to [prompts, heads, n * queries, any], with zeros for finished replies."""
        grid = x.new_zeros(len(self._prompts), x.shape[1], self._n, *x.shape[2:])
        grid[self._group, :, self._sample] = x
        return grid.flatten(2, 3)

    def _by_row(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self._n, -1))[self._group, :, self._sample]


class _PlainBatch:
    """One prompt's replies through the model's own attention and cache."""

    def __init__(self, model: Any, base: Base, prompts: list[Prompt], sampling: Sampling) -> None:
        self._model, self._cache = model, None
        self._tokens = torch.tensor([prompts[0].ids] * sampling.n, device=ranks.device())
        self._rows = list(range(sampling.n))

    def prefill(self) -> Tensor:
        output = self._model(input_ids=self._tokens, past_key_values=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.past_key_values
        return output.logits[self._rows, -1]

    def step(self, tokens: Tensor, keep: list[int]) -> Tensor:
        self._rows = [self._rows[row] for row in keep]  # not every kind of cache can drop rows, so they idle
        self._tokens = torch.zeros_like(self._tokens[:, :1])
        self._tokens[self._rows, 0] = tokens
        return self.prefill()
