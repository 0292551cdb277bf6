"""Ranks on several machines, which are network namespaces here."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT

UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--mount"]
# As Debian and Ubuntu do, each machine resolves its own name to loopback. The first is also the master.
TWO_MACHINES = """
set -e
printf '127.0.1.1 alpha\\n' > alpha
printf '127.0.1.1 beta\\n10.77.0.1 alpha\\n' > beta
export MASTER_ADDR=alpha MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1
become='hostname $1; mount --bind $1 /etc/hosts; ip link set lo up; ip addr add $2/24 dev to_$1; ip link set to_$1 up'
mkfifo made linked
unshare --net --uts --mount sh -ec "echo > made; read _ < linked; $become; RANK=1 \\"\\$3\\" -c \\"\\$4\\"" \\
    sh beta 10.77.0.2 "$1" "$2" &
read _ < made
ip link add to_alpha type veth peer name to_beta netns $!
echo > linked
sh -ec "$become" sh alpha 10.77.0.1
RANK=0 "$1" -c "$2"
wait $!
"""
PROGRAM = f"""
import os, signal, sys
signal.alarm(300)
sys.path.insert(0, {str(ROOT)!r})
from lora_grpo import ranks
ranks.start()
print(ranks.gather(os.environ["GLOO_SOCKET_IFNAME"]))
ranks.stop()
"""


@pytest.mark.slow
def test_machines_whose_names_lead_to_loopback_still_meet(tmp_path, monkeypatch):
    probe = [*UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this machine does not let us make network namespaces")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    command = [*UNSHARE, "sh", "-c", TWO_MACHINES, "sh", sys.executable, PROGRAM]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0 and result.stdout.count("['to_alpha', 'to_beta']") == 2, result.stderr
