"""Run the real trainer on tensors that have shapes and no values, down its CUDA branches, and count."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

_DEVICE = torch.device("meta")
_FSDP = "torch.distributed.fsdp._fully_shard"
_aten = torch.ops.aten


class Memory:
    """The bytes of the device's tensors, now and at most."""

    def __init__(self) -> None:
        self._peak = self.now = 0
        self._sizes: dict[int, int] = {}

    def see(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self._peak = max(self._peak, self.now)

    def take_peak(self) -> int:
        """The most since the last call."""
        peak, self._peak = self._peak, self.now
        return peak

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


class Tally(TorchDispatchMode):
    """Operations on the device, waits for it, and bytes. Where the host reads the device, it reads ones."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.memory = Memory()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the shards
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # the engine's, where an operation arrives before it is taken apart
            with self:
                if (output := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        if function is _aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["host syncs"] += 1
            return 1.0
        if function is _aten._to_copy.default and args[0].device != kwargs.get("device", args[0].device):
            self.counts["host syncs"] += not kwargs.get("non_blocking")
            if args[0].is_meta:
                return torch.ones((), dtype=args[0].dtype).expand(args[0].shape)
        if function is _aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]  # --offload_activations
        output = function(*args, **kwargs)
        given = [x for x in torch.utils._pytree.tree_leaves((output, args)) if isinstance(x, Tensor)]
        on_device = [x for x in given if x.is_meta]
        for tensor in on_device:
            self.memory.see(tensor.untyped_storage())
        if "gather" in function.__name__ and "c10d" in function.namespace:
            self.counts["all-gathers"] += 1
            self.counts["bytes gathered"] += given[0].nbytes
        elif on_device and not _moves_no_data(function):
            self.counts["operations"] += 1
        return output


def _moves_no_data(function: Any) -> bool:
    return function.is_view or any(word in function.__name__ for word in ("empty", "_unsafe_view", "wait", "wrap"))


class _FusedNorm(torch.autograd.Function):
    """CUDA has one kernel for it each way. Without values, torch would take the CPU's many."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *_: Any) -> Tensor:
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0] * ctx.saved_tensors[0], None, None, None


def _efficient_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, **_: Any) -> Tensor:
    """The kernel that CUDA picks for a mask."""
    mask = mask.expand(*query.shape[:-1], key.shape[-2])
    return _aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, scale=scale)[0]


@contextmanager
def as_rank_0_on_a_gpu(
    counter: Tally, ranks: int, card_bytes: float, capability: tuple[int, int] = (9, 0)
) -> Iterator[None]:
    def synchronize() -> None:
        counter.counts["host syncs"] += 1

    def resize(storage: torch.UntypedStorage, size: int, plain: Any = torch.UntypedStorage.resize_) -> None:
        plain(storage, size)  # FSDP2 frees a block's gathered weights in this way
        counter.memory.see(storage)

    dist.init_process_group("cpu:fake,meta:fake", rank=0, world_size=ranks, store=FakeStore())
    replacements: dict[str, Any] = {
        "torch.meta": torch.cpu,  # its streams and events do nothing
        f"{_FSDP}._fully_shard._get_device_from_mesh": lambda mesh: _DEVICE,
        f"{_FSDP}._fsdp_param_group.FSDPParamGroup._validate_no_meta_params": Mock(),
        "torch.cuda.get_device_capability": lambda: capability,
        "torch.cuda.get_device_properties": lambda device: Mock(total_memory=card_bytes),
        "torch.nn.functional.scaled_dot_product_attention": _efficient_attention,
        "torch.nn.functional.rms_norm": _FusedNorm.apply,
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: ["meta"],
        "torch.optim.adam._device_dtype_check_for_fused": Mock(),
        "torch.UntypedStorage.resize_": resize,
        "lora_grpo.ranks.device": lambda: _DEVICE,
        "lora_grpo.ranks.gather": lambda value: [value] * ranks,
        "lora_grpo.ranks.barrier": Mock(),
        "lora_grpo.ranks.wait_for_device": synchronize,
        "lora_grpo.runtime.memory.free": lambda: card_bytes - counter.memory.now,
        # These read the weights' values.
        "lora_grpo.model.loading.fingerprint": lambda model: {},
        "lora_grpo.model.equivalence.fallback_reason": lambda model, blocks, device: "",
        "policy.any": lambda values: False,
    }
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement, create=True))
        yield
