"""scripts/check_gpu.py, offline and without `datasets`: that it passes, and that it can fail."""

import os
import re
import subprocess
import sys

import pytest
from gpu_checks import checks as all_checks
from support import ROOT

from options import Options

pytestmark = pytest.mark.slow


def check_gpu(folder, *arguments, site=""):
    """The exit status, and each check's verdict and text. `site` runs first in every Python process."""
    (folder / "site").mkdir()
    usual = (ROOT / "tests/site/sitecustomize.py").read_text()
    (folder / "site/sitecustomize.py").write_text(f"{usual}import sys\nsys.modules['datasets'] = None\n{site}")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "empty"), "PYTHONPATH": str(folder / "site")}
    command = [sys.executable, ROOT / "scripts/check_gpu.py", *arguments]
    result = subprocess.run(command, cwd=folder, env=env | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert "The report is runs/check_gpu.txt" in result.stdout, result.stderr[-5000:]
    lines = re.findall(r"(?m)^(ok|FAILED|skipped) +(\S+) +(.*)", result.stdout)
    return result.returncode, {name: (verdict, text) for verdict, name, text in lines}


def report(folder):
    return (folder / "runs/check_gpu.txt").read_text()


def test_a_check_for_each_way_of_judging_passes_on_a_cpu(tmp_path):
    """Other tests cover the ground of the rest, and test_sglang_families.py runs checks with SGLang."""
    names = ["vision/bf16", "long_replies", "episodes", "builtin/merged", "builtin/small_steps", "resume"]
    every = all_checks.every("cpu")
    assert {check.judge for check in every if check.name in names} == {check.judge for check in every}
    status, checks = check_gpu(tmp_path, "--device", "cpu", "--only", *names, "graphs/fused")
    assert status == 0 and [checks.pop(name)[0] for name in names] == ["ok"] * len(names), report(tmp_path)
    assert list(checks.values()) == [("skipped", "a CPU has no graphs")]


def test_the_flags_of_every_check_are_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr(all_checks.inputs, "model", lambda family, *_, **__: tmp_path / family)
    for check in all_checks.every("cuda"):
        for command_line in check.command_lines(tmp_path):
            Options.parse(command_line)


BROKEN = """
if any(word.endswith("jobs.json") for word in sys.orig_argv) and "torch.distributed.run" not in sys.orig_argv:
    import trainer
    backward = trainer.Trainer.backward
    def broken(self, batch, loss):
        if self._opts.gradient_checkpointing:
            raise RuntimeError("no kernel for this")
        def scaled(*given):
            value, logged = loss(*given)
            return value * (1 if self._opts.teacher else 1.01), logged
        backward(self, batch, scaled)
    trainer.Trainer.backward = broken
    from lora_grpo.model import attention
    attention._with_sink_key = None
sys.modules["sglang"] = None
"""


def test_a_wrong_gradient_a_crash_and_the_plain_path_fail_and_the_rest_goes_on(tmp_path):
    names = ["text/fp32", "gradient_checkpointing", "teacher", "gpt_oss/fp32", "sglang/merged"]
    status, checks = check_gpu(tmp_path, "--device", "cpu", "--only", *names, site=BROKEN)
    assert status == 1 and [checks[name][0] for name in names] == ["FAILED", "FAILED", "ok", "FAILED", "skipped"]
    assert "the shared path failed" in checks["gpt_oss/fp32"][1]
    assert "gradient: off by 1.0e-02" in checks["text/fp32"][1] and "not installed" in checks["sglang/merged"][1]
    assert checks["gradient_checkpointing"][1] == "RuntimeError: no kernel for this"
    assert "Traceback" in report(tmp_path) and "torch 2." in report(tmp_path)


def test_the_profile_times_ours_beside_plain_peft(tmp_path):
    status, checks = check_gpu(tmp_path, "--device", "cpu", "--profile")
    assert status == 0 and len(checks) == 4, report(tmp_path)
    for name in ("profile/lora-grpo", "profile/plain-peft"):
        assert re.fullmatch(r"[\d,]+ tokens/s, peak [\d.]+ GB, \d+% of the matmul rate", checks[name][1])
    figures = r"[\d,]+ tokens/s, [\d.]+ times generate's [\d,]+, and \d+% of the [\d,]+ that the bandwidth allows"
    assert re.match(figures, checks["profile/sampling/8"][1])
