"""Two machines, as network namespaces on a veth pair. Each has its own name, /dev/shm and folder for the run."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest
from processes import wait_for
from support import ROOT, adapter, assert_close, flags, metrics, run

pytestmark = pytest.mark.slow

ADDRESSES = ("10.199.0.1", "10.199.0.2")
# Once the test has made the file, a beat is this short, and so a dead link ends the run in 6 s.
HURRIED = """
import os, runpy, sys, threading, time
sys.path.insert(0, {root!r})
from lora_grpo.runtime import heartbeat
def hurry():
    while not os.path.exists({signal!r}):
        time.sleep(0.1)
    heartbeat._BEAT_SECONDS = 0.02
threading.Thread(target=hurry, daemon=True).start()
runpy.run_path({root!r} + "/train_colocate.py", run_name="__main__")
"""


class Hosts:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.names = [f"lora-grpo-{os.getpid()}-{number}" for number in range(2)]
        for name in self.names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", self.names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", self.names[1])
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "addr", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        ip("netns", "exec", self.names[0], "unshare", "--mount", "--uts", "true")
        for name in ("disk", "disk0", "disk1"):
            (folder / name).mkdir()
        (folder / "hurried.py").write_text(HURRIED.format(root=str(ROOT), signal=str(folder / "hurry")))

    def start(self, arguments, disks=(0, 1)):
        """Each sees one of two disks as `disk`."""
        processes = []
        for rank, (name, disk) in enumerate(zip(self.names, disks, strict=True)):
            launch = [sys.executable, "-P", ROOT / "lora_grpo/cli/launch.py", "--nnodes=2", f"--node-rank={rank}"]
            launch += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500", self.folder / "hurried.py", *arguments]
            own = f"hostname host{rank} && mount -t tmpfs none /dev/shm && mount --bind disk{disk} disk"
            command = ["ip", "netns", "exec", name, "unshare", "--mount", "--uts", "sh", "-c"]
            command.append(f"{own} && exec {shlex.join(map(str, launch))}")
            with (self.folder / f"log{rank}").open("w") as log:
                processes.append(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))
            self._stack.callback(processes[-1].wait)
            self._stack.callback(processes[-1].kill)
        return processes

    def output(self, rank):
        return (self.folder / f"log{rank}").read_text()


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        try:
            made = Hosts(tmp_path, stack)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        yield made


def test_a_cut_link_ends_both_and_they_resume_with_no_shared_disk(hosts, llama, tmp_path):
    more = "--temperature 0.8 --use_kl_loss --save_steps 0"
    processes = hosts.start(flags(llama, "disk/run", f"{more} --max_steps 9999"))
    wait_for(lambda: "step 2/" in hosts.output(0) or processes[0].poll() is not None)
    ip("-n", hosts.names[0], "link", "set", "wire", "down")
    (tmp_path / "hurry").touch()
    assert all(process.wait(120) for process in processes), hosts.output(0) + hosts.output(1)
    assert "no answer for" in hosts.output(1) and "Saved the last finished step" in hosts.output(0)

    (tmp_path / "hurry").unlink()
    ip("-n", hosts.names[0], "link", "set", "wire", "up")
    out = tmp_path / "disk0/run"
    steps = metrics(out)[-1]["step"] + 2
    processes = hosts.start(["--save_path", "disk/run", "--load_checkpoint", "--max_steps", steps])
    assert not any(process.wait(300) for process in processes), hosts.output(0) + hosts.output(1)
    assert [row["step"] for row in metrics(out)] == list(range(1, steps + 1))
    assert_close(adapter(out), adapter(run(llama, tmp_path / "one_rank", f"{more} --max_steps {steps}")), 1e-3)
    assert not list(tmp_path.glob("disk1/**/*.safetensors"))
