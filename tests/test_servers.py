"""Real SGLang servers that die, stall and return, and trainers that are killed."""

import http.server
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import tiny
from support import REWARD, ROOT, assert_sampled_by_checkpoints, flags, metrics, on_two_ranks, run, torchrun

from _lora_grpo.sglang import pool as _sglang_pool
from _lora_grpo.sglang import server as _sglang_server
from _lora_grpo.sglang.server import Server, ServerError
from errors import RunError
from metrics import Log

KEY = "a-key-for-tests"


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


class UsersServer:
    def __init__(self, model, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self.command = f"-m sglang_cpu --model-path {model} --port {port} --dtype float32 --admin-api-key {KEY} "
        self.command += "--enable-lora --max-lora-rank 4 --lora-target-modules all"
        self.start()

    def start(self):
        with self.log.open("w") as log:
            command, env = [sys.executable, *self.command.split()], os.environ | {"OMP_NUM_THREADS": "1"}
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)

    def wait(self):
        wait_for(lambda: self.process.poll() is not None or Server(self.url, KEY).healthy())
        assert self.process.poll() is None, self.log.read_text()[-3000:]

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def groups(self):
        return self.log.read_text().count('POST /generate HTTP/1.1" 200')


@pytest.fixture(scope="module")
def servers(llama, tmp_path_factory):
    two = [UsersServer(llama, tmp_path_factory.mktemp("server") / "log") for _ in range(2)]
    try:
        for server in two:
            server.wait()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SGLANG_ADMIN_API_KEY", KEY)
            yield two
    finally:
        for server in two:
            server.send(signal.SIGKILL)


def remote(servers):
    return f"--engine_type sglang --max_staleness 1 --engine_url {' '.join(server.url for server in servers)}"


def after_steps(monkeypatch, actions):
    write = Log.write
    monkeypatch.setattr(Log, "write", lambda log, step, row: (write(log, step, row), actions.get(step, int)()))


def test_two_ranks_sample_ahead_on_both_servers_and_leave_them_as_they_were(servers, llama, tmp_path):
    on_two_ranks(tmp_path, {"run": flags(llama, tmp_path, f"{remote(servers)} --max_steps 5")})
    assert_sampled_by_checkpoints(llama, tmp_path, 1e-3)
    assert [row["rollout/staleness"] for row in metrics(tmp_path)] == [0, 1, 1, 1, 1]
    for server in servers:
        assert (
            server.groups() > 8 and len(Server(server.url, KEY).call("/v1/models")["data"]) == 1
        )  # no adapter is left


def test_a_slow_server_gets_less_of_the_work(servers, llama, tmp_path, monkeypatch):
    call, one_at_a_time, before = Server.call, threading.Lock(), []

    def slowed(server, path, *args, **kwargs):
        if server.url == servers[0].url and path == "/generate":
            with one_at_a_time:
                time.sleep(1)
        return call(server, path, *args, **kwargs)

    monkeypatch.setattr(Server, "call", slowed)
    after_steps(monkeypatch, {1: lambda: before.extend(server.groups() for server in servers)})
    run(llama, tmp_path, f"{remote(servers)} --max_staleness 0 --sync_method adapter --rollout_batch_size 12")
    slow, fast = (server.groups() - earlier for server, earlier in zip(servers, before, strict=True))
    assert slow + fast == 24 and 0 < 2 * slow <= fast


def test_the_wrong_model_rank_or_key_is_refused(servers, llama, model, tmp_path, monkeypatch):
    for pretrain, more, message in [
        (tiny.build("llama", tmp_path / "other", seed=1), "", "serves another model"),
        (model("qwen2"), "", "not --pretrain"),
        (llama, "--lora_rank 8", "--max-lora-rank 8"),
    ]:
        with pytest.raises(RunError, match=message):
            run(pretrain, tmp_path / "run", f"{remote(servers)} {more}")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "wrong")
    with pytest.raises(RunError, match="SGLANG_ADMIN_API_KEY"):
        run(llama, tmp_path / "run", remote(servers))


def test_anothers_server_on_our_port_is_never_adopted(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(_sglang_server, "_START_SECONDS", 2)
    own = _sglang_server.OwnServer(["--help"], tmp_path / "log", True, 1)
    own.url = servers[0].url
    with pytest.raises(ServerError, match="did not start"):
        own.wait_until_ready()
    own.stop()
    assert Server(servers[0].url, KEY).healthy()


def test_a_killed_servers_work_is_redone_and_it_rejoins(servers, llama, tmp_path, monkeypatch):
    def comes_back():
        servers[1].start()
        servers[1].wait()
        time.sleep(4)  # the engine looks for it every second

    after_steps(monkeypatch, {2: lambda: servers[1].send(signal.SIGKILL), 4: comes_back})
    run(llama, tmp_path, f"{remote(servers)} --max_steps 9")
    assert len(metrics(tmp_path)) == 9 and servers[1].groups() > 2
    assert_sampled_by_checkpoints(llama, tmp_path, 1e-3)


def test_a_stall_with_no_server_left_stops_the_run(servers, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(_sglang_pool, "_QUIET_SECONDS", 1)
    monkeypatch.setattr(_sglang_server, "_HEALTH_SECONDS", 2)
    after_steps(monkeypatch, {1: lambda: servers[0].send(signal.SIGSTOP)})
    with pytest.raises(RunError, match="no SGLang server is left.*has stalled"):
        run(llama, tmp_path, f"{remote(servers[:1])} --max_staleness 0 --sync_method adapter")


def test_a_failure_reported_with_status_200_is_a_failure():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"success": false, "message": "out of slots"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        threading.Thread(target=stand_in.handle_request).start()
        with pytest.raises(ServerError, match="out of slots"):
            Server(f"http://127.0.0.1:{stand_in.server_port}", "").call("/anything")


def test_no_engine_outlives_its_trainer_and_a_dead_engine_ends_every_rank(llama, tmp_path):
    """Four runs at once, each ended in another way."""
    runs = {}
    for end in ("SIGINT", "SIGTERM", "SIGKILL", "engine"):
        more = f"--engine_type sglang --max_steps 9999 --rewards {REWARD.replace(':score', ':slow')}"
        arguments = [ROOT / "train_colocate.py", *flags(llama, tmp_path / end, more)]
        command = torchrun(2, *arguments, "--engine_tp_size", 2) if end == "engine" else [sys.executable, *arguments]
        with (tmp_path / f"{end}.log").open("w") as log:
            env = os.environ | {"OMP_NUM_THREADS": "1"}
            runs[end] = psutil.Popen(
                command,
                stdout=log,
                stderr=log,
                env=env,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )
    try:
        ports = []
        for end, trainer in runs.items():
            wait_for(lambda: (tmp_path / end / "global_step1_lora").exists() or trainer.poll() is not None)  # noqa: B023
            assert trainer.poll() is None, (tmp_path / f"{end}.log").read_text()
            family = trainer.children(recursive=True)
            server = next(child for child in alive(family) if "sglang.launch_server" in child.cmdline())
            key, command = server.environ()["SGLANG_ADMIN_API_KEY"], server.cmdline()
            ports.append(command[command.index("--port") + 1])
            assert (
                not {"RANK", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"} & set(server.environ())
                and key not in command
            )
            sockets = [
                c for p in alive([server, *server.children(True)]) for c in p.net_connections() if c.status == "LISTEN"
            ]
            assert {listening.laddr.ip for listening in sockets} == {"127.0.0.1"}
            server.kill() if end == "engine" else trainer.send_signal(getattr(signal, end))
            assert trainer.wait(120) != 0
            wait_for(lambda: not alive(family), 30)  # noqa: B023
            files = [tmp_path / f"{end}.log", *(file for file in (tmp_path / end).rglob("*") if file.is_file())]
            assert not any(key.encode() in file.read_bytes() for file in files)
        assert len(set(ports)) == 4 and "sglang_rank0.log:\n" in (tmp_path / "engine.log").read_text()
    finally:
        for trainer in runs.values():
            if trainer.poll() is None:
                trainer.terminate()
