"""The checks. Each is one or more runs of the recipe, and a function that judges their folders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_checks import inputs, machine, oracle, tiny
from lora_grpo.engines.sglang import install

_TASK = Path(__file__).with_name("task.py")
_SMALL = (
    "--lora_rank 8 --lora_alpha 16 --rollout_batch_size 3 --n_samples_per_prompt 4 --generate_max_len 12 "
    "--eval_steps 0 --save_steps 1 --max_ckpt_num 9 --save_trajectories"
)
_GRADIENT = "--max_steps 1 --actor_learning_rate 0 --init_lora_weights false --max_norm 1e9 --temperature 0.7"
_LEARN = "--max_steps 3 --actor_learning_rate 1e-2"
_EPISODES = "--environment {task}:ThreeTurns --generate_max_len 160"
_SHARED_PREFIX = (
    f"--system_prompt {','.join(map(str, range(103)))} --micro_train_tokens 4096"  # 301 tokens, in one pass
)
_CREEP = "--max_steps 3 --actor_learning_rate 1e-6"
_FAMILIES = ("gpt_oss", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")
_SERVED_AS_ADAPTER = {  # what SGLang takes as an adapter, where that is not every layer
    "gpt_oss": "q_proj k_proj v_proj o_proj",
    "qwen3_moe": "q_proj k_proj v_proj o_proj",
    "qwen3_5": "gate_proj up_proj down_proj",
    "qwen3_5_moe": "o_proj",
    "gemma4": "o_proj gate_proj up_proj down_proj",
}


@dataclass
class Check:
    name: str
    family: str
    judge: Callable[..., str]  # is given an `oracle.Run` for each folder; returns figures, or raises
    runs: list[str]  # flags. A run with --load_checkpoint continues in the folder of the one before.
    dtype: str = "fp32"
    ranks: int = 1
    engine: str = "builtin"
    slow: bool = False

    def why_skipped(self) -> str:
        no_sglang = install.why_unusable(self.family) if self.engine == "sglang" else ""
        no_bf16 = machine.why_no_bf16() if self.dtype == "bf16" else ""
        no_nf4 = machine.why_no_nf4() if any("--load_in_4bit" in flags for flags in self.runs) else ""
        return no_sglang or no_bf16 or no_nf4 or (machine.why_one_rank() if self.ranks > 1 else "")

    def folders(self, root: Path) -> list[Path]:
        """One for each run."""
        folders: list[Path] = []
        for number, flags in enumerate(self.runs):
            folders.append(folders[-1] if "--load_checkpoint" in flags else root / self.name / str(number))
        return folders

    def command_lines(self, root: Path) -> list[list[str]]:
        model = inputs.model(self.family, root, wide=self.engine == "sglang")
        paths = {"task": _TASK, "teacher": inputs.model("llama", root, seed=1)}
        sees = self.family in tiny.VISION_FAMILIES and (self.engine, self.family) != ("sglang", "gemma3")
        common = ["--pretrain", str(model), "--prompt_data", str(inputs.data(root, sees))]
        common += ["--rewards", f"{_TASK}:reward", "--dtype", self.dtype, "--engine_type", self.engine]
        return [
            [*common, "--save_path", str(folder), *(word.format(**paths) for word in f"{_SMALL} {flags}".split())]
            for flags, folder in zip(self.runs, self.folders(root), strict=True)
        ]


def every(device: str) -> list[Check]:
    return [*_one_rank(device), *_two_ranks(), *_sglang(device)]


def _gradient(name: str, family: str, flags: str = "", dtype: str = "fp32", ranks: int = 1) -> Check:
    return Check(name, family, oracle.gradient, [f"{_GRADIENT} {flags}"], dtype, ranks)


def _one_rank(device: str) -> list[Check]:
    long = f"{_GRADIENT} {_SHARED_PREFIX} --n_samples_per_prompt 2 --generate_max_len 300 --gradient_checkpointing"
    many = f"{_GRADIENT} {_SHARED_PREFIX} --n_samples_per_prompt 40"  # too many for each to get a copy of the keys
    sliced = f"{_GRADIENT} --n_samples_per_prompt 2 --generate_max_len 1100 --micro_train_tokens 1024"
    sliced += " --offload_activations"
    checks = [
        _gradient("text/fp32", "qwen2"),
        _gradient("text/bf16", "qwen2", dtype="bf16"),
        _gradient("vision/fp32", "qwen2_5_vl"),
        _gradient("vision/bf16", "qwen2_5_vl", dtype="bf16"),
        _gradient("gradient_checkpointing", "qwen2", "--gradient_checkpointing"),
        Check("long_replies", inputs.LONG_WINDED, oracle.long_replies, [long], "bf16", slow=device == "cpu"),
        Check("many_replies", "qwen2", oracle.gradient, [many], "bf16", slow=device == "cpu"),
        _gradient("teacher", "qwen2", "--teacher {teacher}"),
        Check("episodes", "qwen2", oracle.episodes, [f"{_GRADIENT} {_EPISODES}"]),
        Check("builtin/merged", "qwen2", oracle.follows, [f"{_LEARN} --sync_method merged"], "bf16"),
        Check("builtin/small_steps", "qwen2", oracle.kept, [f"{_CREEP} --sync_method merged"], "bf16"),
        Check("builtin/ahead", "qwen2", oracle.follows, [f"{_LEARN} --max_staleness 1"], "bf16"),
        Check("adam_offload", "qwen2", oracle.same_adapter, [_LEARN, f"{_LEARN} --adam_offload"]),
        _resume("resume", ranks=1),
        _gradient("4bit/fp32", "qwen2", "--load_in_4bit"),
        _gradient("4bit/vision", "qwen2_5_vl", "--load_in_4bit", "bf16"),
        Check("4bit/ahead", "qwen2", oracle.follows, [f"{_LEARN} --load_in_4bit --max_staleness 1"]),
        _gradient("fp16", "qwen2", dtype="fp16"),
        _gradient("fp16/4bit", "qwen2", "--load_in_4bit --gradient_checkpointing", "fp16"),
        replace(_resume("fp16/resume", 1, "--load_in_4bit", "fp16"), slow=device == "cpu"),
        _gradient("offload_activations", "qwen2", "--offload_activations"),
        Check("mlp_slices", inputs.LONG_WINDED, oracle.long_replies, [sliced], slow=device == "cpu"),
    ]
    for family in ("sliding", *_FAMILIES):  # the first is Mistral with a window
        checks.append(_gradient(f"{family}/fp32", family))
        checks.append(_gradient(f"{family}/bf16", family, dtype="bf16"))
        checks[-1].slow = device == "cpu"  # only a GPU has other kernels for bf16
    return checks


def _two_ranks() -> list[Check]:
    return [
        _gradient("two_ranks/text", "qwen2", ranks=2),
        _gradient("two_ranks/vision", "qwen2_5_vl", "--gradient_checkpointing", "bf16", ranks=2),
        _gradient("two_ranks/experts", "qwen3_moe", ranks=2),
        _resume("two_ranks/resume", ranks=2),
        _gradient("two_ranks/4bit", "qwen2", "--load_in_4bit --enable_engine_sleep", "fp16", ranks=2),  # sharded
    ]


def _resume(name: str, ranks: int, more: str = "", dtype: str = "fp32") -> Check:
    flags = f"{_LEARN} --adam_offload {more}"
    runs = [flags, f"{flags} --max_steps 1", f"{flags} --load_checkpoint"]
    return Check(name, "qwen2", oracle.same_adapter, runs, dtype, ranks)


def _sglang(device: str) -> list[Check]:
    """Neighbours of one family share a server. Those that send an adapter come first: they need its base intact."""
    dtype = "bf16" if device == "cuda" else "fp32"

    def served(name: str, family: str, flags: str, ranks: int = 1, slow: bool = False) -> Check:
        runs = [f"{_LEARN} --engine_tp_size {ranks} {flags}"]
        return Check(f"sglang/{name}", family, oracle.follows, runs, dtype, ranks, "sglang", slow)

    episodes = f"{_GRADIENT} {_EPISODES} --sync_method adapter"
    checks = [
        served("adapter", "qwen2_5_vl", "--sync_method adapter"),
        served("ahead", "qwen2_5_vl", "--sync_method adapter --max_staleness 1"),
        Check("sglang/episodes", "qwen2_5_vl", oracle.episodes, [episodes], dtype, engine="sglang"),
        served("merged", "qwen2_5_vl", "--sync_method merged"),
        served("checkpoint", "qwen2_5_vl", "--sync_method checkpoint"),
        served("sleep/adapter", "qwen2_5_vl", "--enable_engine_sleep --sync_method adapter"),
        served("sleep/merged", "qwen2_5_vl", "--enable_engine_sleep --sync_method merged"),
        served("offload_base", "qwen2_5_vl", "--offload_base --sync_method merged"),
    ]
    for method in ("adapter", "merged"):  # as the 7B launcher has it
        flags = f"--enable_engine_sleep --sync_method {method}"
        checks.append(served(f"two_ranks/{method}", "qwen2_5_vl", flags, ranks=2, slow=device == "cpu"))
    if device == "cuda":
        checks.append(served("4bit", "qwen2", "--load_in_4bit --sync_method adapter", slow=True))
    for family in ("mistral", *_FAMILIES):
        targets = _SERVED_AS_ADAPTER.get(family, "all-linear")
        methods = {
            "adapter": f"--sync_method adapter --target_modules {targets}",
            "merged": "--sync_method merged",
            "checkpoint": "--sync_method checkpoint --enable_engine_sleep",  # which sends every weight
        }
        checks += [served(f"{family}/{method}", family, flags, slow=True) for method, flags in methods.items()]
    return checks
