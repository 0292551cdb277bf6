"""The count of the 7B step still runs, and the host does not wait for the device inside a pass."""

import re
import subprocess
import sys

from support import ROOT


def test_the_host_waits_once_an_update_and_never_in_a_pass():
    done = subprocess.run([sys.executable, ROOT / "scripts/count_7b.py", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    waits = {stage: int(count) for stage, count in re.findall(r"^(.*): .*?(\d+) host syncs", done.stdout, re.M)}
    assert waits["old and reference log-probs"] == 1  # for the moments
    assert waits["8 updates in 8 passes"] < 2 * 8  # each norm, the moments, and the metrics
