"""Ways to run the recipe, and the oracle: plain transformers and PEFT, one reply at a time."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

import train_colocate
from lora_grpo import adapters
from options import Options

ROOT = Path(__file__).parents[1]
REWARD = f"{ROOT}/tests/noisy_reward.py:score"
SMALL = (
    f"--rewards {REWARD} --lora_rank 4 --lora_alpha 12 --rollout_batch_size 3 --n_samples_per_prompt 4 --dtype fp32 "
    "--generate_max_len 12 --max_steps 3 --actor_learning_rate 3e-3 --eval_steps 0 --save_steps 1 --max_ckpt_num 99 "
    "--save_trajectories --engine_type builtin"
)
# One update from a non-zero B, unclipped: Adam's first moment is then a tenth of the raw gradient.
ONE_GRADIENT = "--max_steps 1 --init_lora_weights false --max_norm 1e9 --temperature 0.7"


def flags(model, out, more=""):
    return f"--pretrain {model} --save_path {out} {SMALL} {more}".split()


def run(model, out, more=""):
    """Train in this process, on one rank."""
    train_colocate.main(Options.parse(flags(model, out, more)))
    return Path(out)


def torchrun(ranks, *arguments):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *map(str, arguments),
    ]


def on_two_ranks(folder, jobs, script="many_runs.py"):
    """Run {name: flags} one after another in one torchrun, which saves importing torch for each."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = torchrun(2, ROOT / "tests" / script, folder / "jobs.json")
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def selected(request, parameter):
    """The values of `parameter` among the selected tests of the requesting module, in order and each once."""
    items = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    return list(dict.fromkeys(item.callspec.params[parameter] for item in items if parameter in item.callspec.params))


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def write_lines(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def metrics(out):
    return lines(out / "metrics.jsonl")


def replies(out, step):
    return lines(out / "trajectories" / f"step{step}.jsonl")


def adapter(out, name="final_ckpt"):
    return load_file(out / name / "adapter_model.safetensors")


def stored(out, kind, name="final_ckpt"):
    tensors = load_file(out / name / "resume.safetensors")
    return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{kind}/")}


def assert_close(found, wanted, relative=1e-4):
    assert found.keys() == wanted.keys() and wanted
    for name in wanted:
        assert (found[name] - wanted[name]).norm() <= relative * wanted[name].norm(), name


def plain_model(model, checkpoint=None):
    sees = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    base = auto.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    return (peft.PeftModel.from_pretrained(base, checkpoint, is_trainable=True) if checkpoint else base).eval()


def plain_logprobs(model, reply, temperature=1.0, pixels=None):
    whole = plain_distributions(model, reply, temperature, pixels)
    return whole.gather(1, torch.tensor(reply["response_ids"])[:, None])[:, 0]


def plain_distributions(model, reply, temperature=1.0, pixels=None):
    """Log-probs of the whole vocabulary before each token of the reply. `pixels` is the processor's output."""
    ids, start = torch.tensor([reply["prompt_ids"] + reply["response_ids"]]), len(reply["prompt_ids"])
    inputs = dict(pixels or {}) | {"input_ids": ids.clone(), "attention_mask": torch.ones_like(ids)}
    if pixels:
        assert pixels["input_ids"][0].tolist() == reply["prompt_ids"]
        inputs["input_ids"][0, start:] = 0  # transformers would take a sampled image token for a slot
    for types in {"mm_token_type_ids", "token_type_ids"} & inputs.keys():
        inputs[types] = torch.nn.functional.pad(inputs[types], (0, ids.shape[1] - start))

    def with_the_reply(embedding, given):
        return torch.cat([given[0][:, :start], ids[:, start:]], 1)

    with ExitStack() as hooks:  # Gemma 4 looks a token up twice
        for embedding in (module for module in model.get_decoder().modules() if hasattr(module, "num_embeddings")):
            if embedding.num_embeddings == model.get_input_embeddings().num_embeddings:
                hooks.enter_context(embedding.register_forward_pre_hook(with_the_reply))
        logits = model(**inputs).logits[0, start - 1 : -1]
    return (logits / temperature).log_softmax(-1)


@torch.no_grad()
def worst_gap(model, some_replies, temperature=1.0):
    gaps = [plain_logprobs(model, reply, temperature) - torch.tensor(reply["logprobs"]) for reply in some_replies]
    return torch.cat(gaps).abs().max().item()


def assert_sampled_by_checkpoints(model, out, tolerance=1e-4, steps=None):
    """Each reply has the log-probs that plain PEFT gives it under the version that it names, and not the base's."""
    checked = 0
    for step in steps or [row["step"] for row in metrics(out) if row["step"]]:
        found = replies(out, step)
        for version in {reply["weight_version"] for reply in found} - {0}:
            own = [reply for reply in found if reply["weight_version"] == version]
            assert worst_gap(plain_model(model, out / f"global_step{version}_lora"), own) < tolerance
            assert worst_gap(plain_model(model), own) > 0.01
            checked += 1
    assert checked


def at_start(policy, out):
    """Set a plain PEFT model to the run's first adapter, and give its trainable weights under our names."""
    weights = adapters.from_peft({name: weight for name, weight in policy.named_parameters() if weight.requires_grad})
    start = stored(out, "start")
    assert weights.keys() == start.keys()  # plain PEFT adapts the very layers that were trained
    for name, tensor in start.items():
        weights[name].data = tensor
    return weights


def assert_plain_gradient(model, out, pixels=lambda reply: None, per_reply=False):
    """A ONE_GRADIENT run has the log-probs and the gradient of the textbook loss."""
    policy, found = plain_model(model, out / "final_ckpt"), replies(out, 1)
    weights = at_start(policy, out)
    for reply in found:
        group = torch.tensor(
            [other["reward"] for other in found if other["prompt_index"] == reply["prompt_index"]]
        ).double()
        advantage = (reply["reward"] - group.mean()) / (group.std() + 1e-6) if group.std() > 0 else 0.0
        logp = plain_logprobs(policy, reply, 0.7, pixels(reply))
        torch.testing.assert_close(torch.tensor(reply["logprobs"]), logp.detach(), rtol=1e-4, atol=1e-5)
        tokens = len(logp) * len(found) if per_reply else sum(len(other["logprobs"]) for other in found)
        (-advantage * logp.sum() / tokens).backward()
    assert_close({n: 10 * t for n, t in stored(out, "exp_avg").items()}, {n: w.grad for n, w in weights.items()})
    assert metrics(out)[-1]["sync/logprob_gap"] < 1e-4
