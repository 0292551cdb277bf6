"""The ends of the supported range. All other tests run on the newest that installs beside SGLang, which pins openai."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, lines, metrics, write_lines

OLDEST = ROOT / ".venv/oldest/bin/python"  # scripts/test.sh makes it from oldest.txt
pytestmark = pytest.mark.slow
needs_oldest = pytest.mark.skipif(not OLDEST.exists(), reason="scripts/test.sh has not made .venv/oldest")


def ran(*command, status=0, **given):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **given)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


@needs_oldest
def test_the_oldest_releases_give_plain_pefts_gradient_and_a_missing_package_is_a_skip(tmp_path):
    names = ["two_ranks/vision", "4bit/fp32", "sglang/merged", "graphs/4bit"]
    output = ran(OLDEST, ROOT / "scripts/check_gpu.py", "--device", "cpu", "--only", *names, cwd=tmp_path)
    assert re.search(r"(?m)^ok +two_ranks/vision", output)
    assert len(re.findall(r"(?m)^skipped .* is not installed", output)) == 3


@needs_oldest
def test_numbers_are_graded_without_math_verify(llama, tmp_path):
    rows = [{"question": f"q{number}", "answer": f"So it is.\n#### {number % 2 + 2}"} for number in range(6)]
    more = ["--eval_holdout", 2, "--max_steps", 1, "--generate_max_len", 4, "--reply_prefix", r"\boxed{\sqrt{4}}"]
    flags = ["--pretrain", llama, "--prompt_data", write_lines(tmp_path / "d.jsonl", rows), *more]
    ran(OLDEST, ROOT / "scripts/can_run.py", "--", "train_colocate.py", *flags)
    assert "math-verify is not installed" in ran(OLDEST, ROOT / "train_colocate.py", *flags, "--save_path", tmp_path)
    assert metrics(tmp_path)[-1]["step"] == 1 and len(lines(tmp_path / "evaluations/step1.jsonl")) == 2


@needs_oldest
@pytest.mark.parametrize(
    ("flags", "lacks"),
    [
        ("--load_in_4bit --prompt_data openai/gsm8k", "bitsandbytes, datasets"),
        ("--eval_data test.parquet", "datasets"),
        ("--rewards judge --judge_url http://127.0.0.1:1/v1", "openai"),
    ],
)
def test_a_launcher_passes_over_an_environment_that_lacks_what_the_run_needs(flags, lacks):
    command = [OLDEST, ROOT / "scripts/can_run.py", "--", "--standalone", "train_colocate.py", *flags.split()]
    assert f"since it lacks {lacks}." in ran(*command, status=1)


def test_a_judge_works_through_the_newest_openai():
    path = os.pathsep.join([str(ROOT / ".venv/agents-sdk"), str(ROOT), str(ROOT / "tests")])
    code = "import openai, judge_server; assert openai.__version__ >= '3'; judge_server.check_one_group()"
    ran(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": path, "OPENAI_ORG_ID": "org-secret"})
