"""The count of the 7B step still runs, and the host does not wait for the device inside a pass."""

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
