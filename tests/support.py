"""Ways to run the recipe, and to compare a run with the oracle in scripts/gpu_checks/plain.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu_checks import plain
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
lines, plain_model, plain_logprobs, plain_distributions = plain.lines, plain.model, plain.logprobs, plain.distributions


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
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def selected(request, parameter):
    """The values of `parameter` among the selected tests of the requesting module, in order and each once."""
    items = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    return list(dict.fromkeys(item.callspec.params[parameter] for item in items if parameter in item.callspec.params))


def slow_but(quick, cases):
    """Cases for `parametrize`, of which only those in `quick` belong to the quick tier."""
    marked = [(case, () if case in quick else pytest.mark.slow) for case in cases]
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=marks) for case, marks in marked]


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
    logp = plain.textbook_backward(found, lambda r: plain_logprobs(policy, r, 0.7, pixels(r)), per_reply=per_reply)
    torch.testing.assert_close(plain.reported(found), logp, rtol=1e-4, atol=1e-5)
    assert_close({n: 10 * t for n, t in stored(out, "exp_avg").items()}, {n: w.grad for n, w in weights.items()})
    assert metrics(out)[-1]["sync/logprob_gap"] < 1e-4
