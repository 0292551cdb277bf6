"""The count of the 7B step still runs, and the host does not wait for the device inside a pass."""

import json
import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_the_host_waits_once_an_update_and_the_base_is_gathered_once():
    done = subprocess.run([sys.executable, ROOT / "scripts/count_7b.py", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    waits = {stage: int(count) for stage, count in re.findall(r"^(.*): .*?(\d+) host syncs", done.stdout, re.M)}
    training = waits["old and reference log-probs, and 8 updates in 8 passes"]
    assert training <= 2 * 8  # each norm, the moments' two moves, and the metrics
    assert waits["snapshot"] == 1 and waits["the whole step"] <= 40
    assert 28 * float(re.search(r"([\d.]+) GB gathered", done.stdout)[1]) <= 60  # the model has 28 such layers


COUNT = """
import json, sys, pathlib, count_memory as c
long = "--load_in_4bit --generate_max_len 32000 --n_samples_per_prompt 2"
rows = [c.Row(15, "7B", f"{long} {more}") for more in sys.argv[2:]]
print(json.dumps([c.count(row, pathlib.Path(sys.argv[1]), layers=3) for row in rows]))
"""


@pytest.mark.slow
def test_the_estimate_is_near_the_count_and_offloaded_inputs_leave_the_device(tmp_path):
    command = [sys.executable, "-c", COUNT, tmp_path, "--gradient_checkpointing", "--offload_activations"]
    done = subprocess.run(command, cwd=ROOT / "scripts", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kept, offloaded = json.loads(done.stdout.splitlines()[-1])
    for counted, estimated in (kept["training"], offloaded["training"]):
        assert counted < estimated < 1.15 * counted
    store = 2 * 2 * 32000 * 3 * 2 * 512 * 2  # two groups of two replies: three layers' keys and values
    assert 2.5e9 + store < kept["sampling"][0] < kept["sampling"][1]
    assert kept["training"][0] - offloaded["training"][0] > 2 * 32000 * 3584 * 2  # the inputs of two layers, at least
