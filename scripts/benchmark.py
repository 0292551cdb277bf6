"""Step time and peak memory beside TRL's GRPOTrainer, on the same work, in one run.

    pip install trl matplotlib
    python scripts/benchmark.py [WORK ...] [--gsm8k FOLDER] [--geo3k FOLDER] [--beside COMMIT]

Each side runs in a process of its own, one after the other. docs/reference/performance.md has the method.
"""

import argparse
import json
import os
import pickle
import random
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(_ROOT))
_TEXT, _VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_RANK, _TILE = 64, 512
_CALCULATOR, _TOOLS_TEMPLATE = _ROOT / "examples/calculator.py", _ROOT / "examples/tools.jinja"
# Random models with SmolLM2-135M's width and tokenizer, and about as many parameters at work on a token.
_RANDOM: dict[str, dict[str, Any]] = {
    "qwen3_5_text": dict(num_hidden_layers=24, linear_num_key_heads=9, linear_num_value_heads=9)
    | dict(linear_key_head_dim=64, linear_value_head_dim=64),
    "qwen3_moe": dict(num_hidden_layers=30, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=384),
    # As deep, and too thin to compute anything: what is left is the cost of launches.
    "llama": dict(num_hidden_layers=30, hidden_size=32, intermediate_size=64)
    | dict(num_attention_heads=4, num_key_value_heads=2, head_dim=8),
}
_SMOL: dict[str, Any] = dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, tie_word_embeddings=True)
_SMOL |= dict(num_attention_heads=9, num_key_value_heads=3, head_dim=64, bos_token_id=1, eos_token_id=2, pad_token_id=2)


@dataclass(frozen=True)
class _Work:
    prompts: int
    tokens: int  # of a reply
    trl_micro_batch: int  # replies a pass: about 1,200 tokens, TRL's fastest on gsm8k
    model: str = _TEXT
    natural: bool = False  # replies end when the model ends them
    examples: int = 0  # worked problems before the question
    replies: int = 8
    temperature: float = 1.0
    sft: bool = False  # the rows' own solutions are learned, beside TRL's SFTTrainer
    turns: int = 1  # with more, the problems are sums of so many numbers, and the model has a calculator
    agent: bool = False  # the calculator is that of examples/agent.py, which calls our endpoint
    rank: int = _RANK
    four_bits: bool = False  # TRL then runs QLoRA


_WORKS = {
    "gsm8k": _Work(4, 64, 8),
    "geo3k": _Work(2, 32, 8, _VISION),
    "natural": _Work(2, 256, 4, natural=True),
    "long_prompt": _Work(1, 64, 1, examples=5),
    "long_reply": _Work(2, 512, 2),
    "few_shot": _Work(8, 16, 1, examples=5, replies=4),
    "episodes": _Work(4, 192, 4, natural=True, temperature=0.3, turns=3),
    "sft": _Work(8, 512, 2, natural=True, replies=1, sft=True),
    "qwen3_5": _Work(4, 64, 8, "qwen3_5_text"),
    "qwen3_moe": _Work(4, 64, 8, "qwen3_moe"),
    "thin": _Work(1, 256, 2, "llama", replies=2),
    "1.7b": _Work(1, 8, 4, _LARGE, replies=4, rank=16),
    "1.7b_4bit": _Work(1, 8, 4, _LARGE, replies=4, rank=16, four_bits=True),
}


def _random_model(family: str, folder: Path) -> str:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SMOL | _RANDOM[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(_TEXT).save_pretrained(folder)
    return str(folder)


def _reward(response: str, answer: str = "", row: Any = None) -> float:
    """Arbitrary, so that no group is tied and neither side can skip one."""
    return random.random()


def _sum(rng: random.Random, count: int) -> list[dict[str, Any]]:
    """A chat in which the assistant calls the calculator for each plus, and then answers."""
    total, *others = (rng.randint(10_000, 99_999) for _ in range(count))
    chat: list[dict[str, Any]] = [{"role": "user", "content": f"What is {' + '.join(map(str, [total, *others]))}?"}]
    for number in others:
        call = {"name": "calculator", "arguments": {"expression": f"{total} + {number}"}}
        total += number
        chat.append({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]})
        chat.append({"role": "tool", "name": "calculator", "content": str(total)})
    return [*chat, {"role": "assistant", "content": f"It is {total}."}]


def _rows(work: _Work, args: argparse.Namespace) -> list[dict[str, Any]]:
    """One step's problems. Every step repeats them, so all steps are the same work."""
    from lora_grpo.data import datafiles

    if work.turns > 1:
        rng = random.Random(0)
        worked = _sum(rng, work.turns)
        return [{"prompt": worked + _sum(rng, work.turns)[:1]} for _ in range(work.prompts)]
    rows = datafiles.read(args.geo3k if work.model == _VISION else args.gsm8k, "train").rows
    if work.model == _VISION:
        return [{"prompt": rows[i]["problem"], "image": rows[i]["images"][0]["bytes"]} for i in range(work.prompts)]
    if work.sft:
        return [{"prompt": rows[i]["question"], "completion": rows[i]["answer"]} for i in range(work.prompts)]
    shown = "".join(f"{rows[-i]['question']}\n{rows[-i]['answer']}\n\n" for i in range(1, work.examples + 1))
    return [{"prompt": shown + rows[i]["question"]} for i in range(work.prompts)]


def _ours(work: _Work, rows: list[Any], args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    import base64

    for row in rows:
        if "image" in row:
            row["image"] = "data:image/png;base64," + base64.b64encode(row["image"]).decode()
    (folder / "data.json").write_text(json.dumps(rows))
    flags = f"""--pretrain {work.model} --prompt_data {folder}/data.json --save_path {folder}/run --no_shuffle
        --rewards {__file__}:_reward --lora_rank {work.rank} --n_samples_per_prompt {work.replies}
        --rollout_batch_size {work.prompts} --generate_max_len {work.tokens} --max_steps {args.warmup + args.steps}
        --eval_steps 0 --save_steps 0 --save_trajectories --max_pixels {_TILE**2} --dtype {args.dtype}
        --actor_learning_rate 1e-6 --temperature {work.temperature} {"" if work.natural else "--ignore_eos"}"""
    if work.four_bits:
        flags += " --load_in_4bit"
    if work.turns > 1:
        flags += f" --agent {_ROOT}/examples/agent.py:solve" if work.agent else f" --tools {_CALCULATOR}:calculator"
        flags += f" --chat_template {_TOOLS_TEMPLATE} --max_turns {work.turns}"
    if work.sft:
        flags += " --mode sft"
    from safetensors.torch import load_file

    sys.argv[1:] = [*flags.split(), *args.flags.split()]
    runpy.run_module("train_colocate", run_name="__main__")  # the command line is the same in every commit
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    last = [json.loads(line) for line in (folder / f"run/trajectories/step{len(steps)}.jsonl").read_text().splitlines()]
    return {
        "seconds": fmean(step["time/step"] for step in steps[args.warmup :]),
        "first": steps[0]["time/step"],
        "prompt": fmean(len(reply["prompt_ids"]) for reply in last),
        "reply": fmean(step["rollout/response_len"] for step in steps[args.warmup :]),
        "turns": fmean(step.get("rollout/turns", 1) for step in steps[args.warmup :]),
        "steps": steps,
        "trained": sum(
            half.numel() for half in load_file(folder / "run/final_ckpt/adapter_model.safetensors").values()
        ),
    }


def _trl(work: _Work, given: list[Any], args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    import io

    import datasets
    import peft
    import torch
    import transformers
    import trl
    from PIL import Image
    from trl.chat_template_utils import qwen3_template

    rows: list[dict[str, Any]] = []
    for row in given:
        chat = row["prompt"] if work.turns > 1 else [{"role": "user", "content": row["prompt"].replace("<image>", "")}]
        rows.append({"prompt": chat})
        rows[-1] |= {"completion": [{"role": "assistant", "content": row["completion"]}]} if work.sft else {}
        rows[-1] |= {"image": Image.open(io.BytesIO(row["image"])).convert("RGB")} if "image" in row else {}
    processor = transformers.AutoProcessor.from_pretrained(work.model)
    if work.model == _VISION:
        processor.image_processor.do_image_splitting = False
        processor.image_processor.size = type(processor.image_processor.size)(longest_edge=_TILE)
    tools = None
    if work.turns > 1:
        tools = [runpy.run_path(str(_CALCULATOR))["calculator"]]
        processor.chat_template, processor.response_template = _TOOLS_TEMPLATE.read_text(), qwen3_template
    micro, ends, turns = args.trl_micro_batch or work.trl_micro_batch, [], []

    def rewards(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
        turns.append(fmean(sum(message["role"] == "assistant" for message in chat) for chat in completions))
        return [_reward("") for _ in completions]

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    # Continuous batching ignores `min_new_tokens`, and takes a negative id for "no token ends a reply".
    full_length = {"eos_token_id": -1} if args.trl_continuous else {"min_new_tokens": work.tokens}
    common: dict[str, Any] = dict(
        output_dir=str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=args.dtype == "bf16",
        model_init_kwargs={"dtype": torch.bfloat16 if args.dtype == "bf16" else torch.float32},
        gradient_checkpointing=False,  # on by default, and slower
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=work.prompts * work.replies // micro,
        max_steps=args.warmup + args.steps,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    sampling: dict[str, Any] = dict(
        num_generations=work.replies,
        use_transformers_continuous_batching=args.trl_continuous,
        max_completion_length=work.tokens,
        max_tool_calling_iterations=work.turns - 1,
        temperature=work.temperature,
        generation_kwargs=None if work.natural else full_length,
    )
    # The same layers as ours. `_compare` checks that both sides train as many parameters.
    layers: dict[str, Any] = {"target_modules": r".*(text_model|^model)\.layers\..*_proj(_\w+)?"}
    if hasattr(transformers.AutoConfig.from_pretrained(work.model), "num_experts_per_tok"):
        layers["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
        layers["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    nf4: dict[str, Any] = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    nf4["bnb_4bit_compute_dtype"] = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    if work.sft:
        make = partial(trl.SFTTrainer, args=trl.SFTConfig(**common))
    else:
        make = partial(trl.GRPOTrainer, args=trl.GRPOConfig(**common, **sampling), reward_funcs=rewards, tools=tools)
    trainer = make(
        model=work.model,
        processing_class=processor,
        train_dataset=datasets.Dataset.from_list(rows * (args.warmup + args.steps)),
        peft_config=peft.LoraConfig(r=work.rank, lora_alpha=2 * work.rank, **layers),
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4) if work.four_bits else None,
        callbacks=[Clock()],
    )
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    if work.sft:
        learned = fmean(sum(label != -100 for label in row["labels"]) for row in trainer.train_dataset)
        lengths, turns = [learned] * len(ends), [1] * len(ends)
    trained = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    return {
        "seconds": (ends[-1] - ends[args.warmup]) / args.steps,
        "first": ends[1] - ends[0],
        "reply": fmean(lengths[args.warmup :]),
        "turns": fmean(turns[args.warmup :]),
        "trained": trained,
    }


def _limit(work: _Work, prompt: float, reply: float, dtype: str) -> float:
    """Seconds that our step's matrix products would take at this machine's best rate."""
    import torch
    import transformers

    from lora_grpo.model import matmul

    on_gpu = torch.cuda.is_available()
    size = 8192 if on_gpu else 2048
    x = torch.randn(size, size, device="cuda" if on_gpu else "cpu", dtype=torch.bfloat16 if dtype == "bf16" else None)
    best = float("inf")
    for product in (torch.mm, matmul.linear) * 12:
        began = time.perf_counter()
        product(x, x)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    config = transformers.AutoConfig.from_pretrained(work.model)
    text = config.get_text_config()
    width, keys, inner = text.hidden_size, text.num_key_value_heads * text.head_dim, text.intermediate_size
    shapes = [(width, width), (width, keys)] * 2 + [(width, inner)] * 3
    base = text.num_hidden_layers * sum(a * b for a, b in shapes)
    adapter = text.num_hidden_layers * _RANK * sum(a + b for a, b in shapes)
    # Every weight is used to sample, in the forward pass and in the backward pass; an adapter also gets a gradient.
    products = (prompt + work.replies * reply) * 3 * (
        base + adapter
    ) + work.replies * reply * 3 * width * text.vocab_size
    pairs = prompt**2 / 2 + work.replies * reply * (prompt + reply / 2)
    products += pairs * text.num_hidden_layers * width * 8  # attention: 2 to sample, 2 forward, 4 backward
    if work.model == _VISION:
        tower, patches = config.vision_config, (_TILE // config.vision_config.patch_size) ** 2
        a_patch = tower.hidden_size * (4 * tower.hidden_size + 2 * tower.intermediate_size + 2 * patches)
        products += patches * tower.num_hidden_layers * a_patch
    return work.prompts * products / (size**3 / best)


def _products_of_a_token(rows: int) -> float:
    """Seconds that SmolLM2-135M's matrix products take in one decode step, joined and packed as the engine has them."""
    import torch

    from lora_grpo.model import matmul

    width, inner, keys = _SMOL["hidden_size"], _SMOL["intermediate_size"], 3 * _SMOL["head_dim"]
    shapes = [(width + 2 * keys, width), (width, width), (2 * inner, width), (width, inner)] * 30
    shapes.append((_SMOL["vocab_size"], width))
    pairs = [(torch.randn(rows, shape[1]), matmul.packed(torch.randn(shape))) for shape in shapes]
    times = []
    for _ in range(64):
        began = time.perf_counter()
        for x, weight in pairs:
            matmul.linear(x, weight)
        times.append(time.perf_counter() - began)
    return median(times)


def _measure(side: str, name: str, args: argparse.Namespace, **more: Any) -> dict[str, Any]:
    """`side` is "ours", "trl", or "beside" for the commit that --beside names."""
    with tempfile.TemporaryDirectory() as folder:
        work = replace(_WORKS[name], **more.pop("change", {}))
        Path(folder, "work").write_bytes(pickle.dumps((vars(work), _rows(work, args))))
        if side == "beside":
            files = subprocess.run(["git", "archive", args.beside], cwd=_ROOT, stdout=subprocess.PIPE, check=True)
            subprocess.run(["tar", "-x", "-C", folder], input=files.stdout, check=True)
        job = json.dumps(vars(args) | {"side": side, "folder": folder, "pin": False} | more)
        child = subprocess.run([sys.executable, __file__, "--job", job], capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{side} failed on {name}:\n{child.stderr[-4000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def _pin_to_cores() -> None:
    """Keep this process on one CPU core, and the SGLang server that it starts on another."""
    engines, trainers = ({core} for core in sorted(os.sched_getaffinity(0))[:2])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, trainers)
    from lora_grpo.engines.sglang.process import OwnServer

    start = OwnServer.__init__

    def start_elsewhere(*args: Any) -> None:
        os.sched_setaffinity(0, engines)  # a child inherits it
        start(*args)
        os.sched_setaffinity(0, trainers)

    OwnServer.__init__ = start_elsewhere  # type: ignore[method-assign, assignment]


def _do_job(args: argparse.Namespace) -> None:
    if args.pin:
        _pin_to_cores()
    if args.side == "trl" and args.trl_warmup is not None:
        args.warmup = args.trl_warmup
    if args.side == "beside":
        sys.path[sys.path.index(str(_ROOT))] = args.folder
    folder = Path(args.folder)
    fields, rows = pickle.loads((folder / "work").read_bytes())
    work = _Work(**fields)
    result = (_trl if args.side == "trl" else _ours)(work, rows, args, folder)
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result["bytes"] = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
    # `_limit` knows Llama's products, and no beginning that several prompts share.
    shares_a_beginning = work.turns > 1 or (work.examples and work.prompts > 1)
    if args.side == "ours" and work.model in (_TEXT, _VISION) and not (shares_a_beginning or work.sft):
        result["limit"] = _limit(work, result["prompt"], result["reply"], args.dtype)
    (folder / "result.json").write_text(json.dumps(result))


def _compare(name: str, args: argparse.Namespace) -> None:
    work, labels = _WORKS[name], {"ours": "lora-grpo", "beside": args.beside, "trl": "" if args.no_trl else "TRL"}
    labels = {side: label for side, label in labels.items() if label}
    with tempfile.TemporaryDirectory() as folder:
        change = {"model": _random_model(work.model, Path(folder))} if work.model in _RANDOM else {}
        runs = [[_measure(side, name, args, change=change) for side in labels] for _ in range(args.runs)]
    by_label = dict(zip(labels.values(), zip(*runs, strict=True), strict=True))
    ours = _medians(by_label["lora-grpo"])
    print(f"{name}: {work.prompts} prompts of {ours['prompt']:.0f} tokens, {work.replies} replies each")
    for label, each in by_label.items():
        result = _medians(each)
        seconds, gigabytes, reply = result["seconds"], result["bytes"] / 1e9, result["reply"]
        if ours["trained"] != result["trained"]:
            sys.exit(f"{name}: we trained {ours['trained']:,} parameters, and {label} {result['trained']:,}")
        if not work.natural and ours["reply"] != reply:
            sys.exit(f"{name}: our replies had {ours['reply']:.0f} tokens, and {label}'s {reply:.0f}")
        turns = f" in {result['turns']:.1f} turns" if work.turns > 1 else ""
        print(f"  {label:10}{seconds:7.1f} s a step {gigabytes:6.2f} GB, {reply:.0f} tokens a reply{turns}")
        every = ", ".join(f"{run['seconds']:.1f}" for run in each)
        print(f"  {'':10}the runs: {every} s; a first step: {result['first']:.1f} s")
        if label != "lora-grpo":
            speed, memory = seconds / ours["seconds"], ours["bytes"] / result["bytes"]
            print(f"  {'':10}we have {speed:.2f} times its speed in {memory:.2f} of its memory")
    if limit := ours.get("limit"):
        print(f"  our matrix products alone would take {limit:.1f} s")
    sys.stdout.flush()


def _medians(results: Sequence[dict[str, Any]]) -> dict[str, float]:
    return {key: median(result[key] for result in results) for key in results[0] if key != "steps"}


def _decoding(args: argparse.Namespace) -> None:
    """8 replies of 256 tokens on one CPU core, beside their matrix products."""
    import torch

    torch.set_num_threads(1)
    with patch.dict(os.environ, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""):
        for side in ("ours", "beside") if args.beside else ("ours",):
            before = _products_of_a_token(8)
            (step,) = _measure(side, "gsm8k", args, change={"prompts": 1, "tokens": 256}, warmup=0, steps=1)["steps"]
            token, products = step["time/rollout"] / 256, fmean([before, _products_of_a_token(8)])
            print(
                f"decoding, {args.beside if side == 'beside' else 'lora-grpo'}: {1000 * token:.1f} ms a token, "
                f"{products / token:.0%} of the rate of its products alone ({1000 * products:.1f} ms)"
            )


def _scaling(args: argparse.Namespace) -> None:
    small, large = (_measure("ours", "gsm8k", args, change={"prompts": prompts}) for prompts in (4, 40))
    few, many = (result["prompt"] + _WORKS["gsm8k"].replies * result["reply"] for result in (small, large))
    seconds, memory = large["seconds"] / small["seconds"], large["bytes"] / small["bytes"]
    print(f"scaling: 40 prompts against 4: tokens x {10 * many / few:.1f}, time x {seconds:.1f}, memory x {memory:.2f}")


def _agent(args: argparse.Namespace) -> None:
    """The step of examples/agent.sh once it has learned its task, beside the same episodes through --tools."""
    work = {"tokens": 80, "turns": 2, "rank": 16}
    with tempfile.NamedTemporaryFile("w") as template:  # OpenAI's schemas have no type for a result, so show none
        shown = '{"name": tool.function.name, "parameters": tool.function.parameters} | tojson'
        print(_TOOLS_TEMPLATE.read_text().replace("tool.function | tojson", shown), file=template, flush=True)
        measure = partial(_measure, "ours", "episodes", args, flags=f"{args.flags} --chat_template {template.name}")
        runs = [[measure(change=work | {"agent": agent}) for agent in (False, True)] for _ in range(args.runs)]
    tools, agent = (_medians(results) for results in zip(*runs, strict=True))
    print(f"agent: {agent['seconds'] / tools['seconds']:.2f} times as long as through --tools")
    for flag, result in {"--tools": tools, "--agent": agent}.items():
        sizes = (
            f"prompts of {result['prompt']:.0f} tokens, {result['reply']:.1f} a reply in {result['turns']:.2f} turns"
        )
        print(f"  {flag}{result['seconds']:6.1f} s a step; {sizes}")


def _planning(args: argparse.Namespace) -> None:
    """One rank's time to plan 1,024 prompts with 16 replies of up to 2,048 tokens."""
    from types import SimpleNamespace

    import packing
    from lora_grpo.records import Group, Prompt, Reply
    from options import Options

    rng, groups = random.Random(0), []
    for number in range(1024):
        ids = [*range(100), *rng.choices(range(1000), k=rng.randint(50, 900))]
        lengths = [rng.randint(1, 2048) for _ in range(16)]
        replies = [Reply([1] * n, [0.0] * n, True, token_advantages=[1.0] * n) for n in lengths]
        groups.append(Group(Prompt(number, "", "", ids, ids, [], "", {}), replies))
    base: Any = SimpleNamespace(fallback_reason="", image_token=None)
    for size in (1, 64):
        with patch("lora_grpo.ranks.rank", return_value=0), patch("lora_grpo.ranks.size", return_value=size):
            began = time.perf_counter()
            packing.plan(groups, base, Options(rollout_batch_size=1024, n_samples_per_prompt=16))
            print(f"planning: {time.perf_counter() - began:.2f} s for {size} ranks")


def _overlap(args: argparse.Namespace) -> None:
    """SGLang on one CPU core and the trainer on another, in turn and then sampling ahead."""
    # Short replies make the two stages about as long. Where sampling is still slower, add --flags=--use_kl_loss.
    work: dict[str, Any] = {"pin": True, "warmup": 1, "change": {"tokens": 12}}
    flags = f"{args.flags} --engine_type sglang --sync_method adapter --max_staleness"
    runs = [
        _measure("ours", "gsm8k", args, flags=f"{flags} {ahead}", steps=steps, **work)["steps"]
        for ahead, steps in ((0, 3), (1, 8))
    ]
    in_turn, ahead = runs[0][1:], runs[1][2:-1]  # without the steps that fill the queue and empty it
    sample, train, sync = (fmean(step[f"time/{stage}"] for step in in_turn) for stage in ("rollout", "train", "sync"))
    print(f"overlap: alone, sampling takes {sample:.1f} s and training {train:.1f} s; a sync takes {sync:.1f} s")
    for label, rows in (("in turn", in_turn), ("sampling ahead", ahead)):
        seconds = fmean(step["time/step"] for step in rows)
        print(f"  {label:15}{seconds:5.1f} s a step, {seconds / max(sample, train):.2f} times the slower stage")
    if args.plot:
        from plots import _timelines

        _timelines(runs, args.plot)


def _main() -> None:
    others = {"decoding": _decoding, "scaling": _scaling, "agent": _agent, "planning": _planning, "overlap": _overlap}
    names = [*_WORKS, *others]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", help=f"{', '.join(names)} (default: all)")
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="Hub name or folder")
    parser.add_argument("--geo3k", default="hiyouga/geometry3k", help="Hub name or folder")
    parser.add_argument("--beside", metavar="COMMIT", help="compare with this commit of the recipe too")
    parser.add_argument("--no_trl", action="store_true", help="leave TRL out")
    parser.add_argument("--steps", type=int, default=1, help="timed steps")
    parser.add_argument("--warmup", type=int, default=1, help="steps before those")
    parser.add_argument("--trl_warmup", type=int, help="TRL's, if it is to have another number")
    parser.add_argument("--runs", type=int, default=1, help="of each side, in turn; the medians are printed")
    parser.add_argument("--trl_continuous", action="store_true", help="TRL samples with continuous batching")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trl_micro_batch", type=int, help="try TRL with another number of replies a pass")
    parser.add_argument("--flags", default="--engine_type builtin", help="more flags for this recipe")
    parser.add_argument("--plot", help="draw overlap's two timelines into this file")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return _do_job(argparse.Namespace(**json.loads(args.job)))
    if unknown := set(args.works) - set(names):
        parser.error(f"{unknown.pop()} is not one of {', '.join(names)}")
    for name in args.works or names:
        if name in _WORKS:
            _compare(name, args)
        else:
            others[name](args)


if __name__ == "__main__":
    _main()
