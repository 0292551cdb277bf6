"""Real SGLang servers that die, stall and return, and trainers that are killed."""

import asyncio
import http.server
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
import torch
import transformers
from gpu_checks import tiny
from processes import alive, server_of, wait_for
from support import (
    ROOT,
    assert_sampled_by_checkpoints,
    flags,
    metrics,
    on_two_ranks,
    plain_logprobs,
    plain_model,
    run,
)

import prompts
from lora_grpo import event_loop, ranks
from lora_grpo.engines.sglang import pool, process
from lora_grpo.engines.sglang import server as server_module
from lora_grpo.engines.sglang.engine import SglangEngine
from lora_grpo.engines.sglang.server import Server, ServerError
from lora_grpo.errors import RunError
from lora_grpo.logs.log import Log
from lora_grpo.records import Reply, Request, Sampling, Turn
from options import Options
from policy import describe

pytestmark = pytest.mark.slow
KEY = "a-key-for-tests"


def from_manual(start):
    """The rest of the command that begins so."""
    return (ROOT / "docs/sharing.md").read_text().partition(f"```bash\n{start}")[2].partition("```")[0]


def healthy(url):
    return event_loop.run(Server(url, KEY).healthy())


class UsersServer:
    def __init__(self, log, flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self.command = f"-m sglang_cpu --dtype float32 {flags} --port {port} --admin-api-key {KEY}"
        self.start()

    def start(self):
        with self.log.open("w") as log:
            command, env = [sys.executable, *self.command.split()], os.environ | {"OMP_NUM_THREADS": "1"}
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)

    def wait(self):
        wait_for(lambda: self.process.poll() is not None or healthy(self.url))
        assert self.process.poll() is None, self.log.read_text()[-3000:]

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def groups(self):
        return self.log.read_text().count('POST /generate HTTP/1.1" 200')


@pytest.fixture(scope="module")
def sums(llama, tmp_path_factory):
    """A finished run with a chat template of its own."""
    out = tmp_path_factory.mktemp("sums")
    (out / "t.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}A:")
    return run(llama, out, f"--max_steps 1 --max_samples 3 --actor_learning_rate 0.1 --chat_template {out}/t.jinja")


@pytest.fixture(scope="module")
def servers(llama, sums, tmp_path_factory):
    """The second is started as the manual serves an adapter."""
    room = "--max-lora-rank 4 --lora-target-modules all"  # for a trainer's adapters
    serving = from_manual("python -m sglang.launch_server").replace("\\\n", "").replace("runs/sums", str(sums))
    serving = serving.replace(Options.pretrain, str(llama))
    both = f"--model-path {llama} --enable-lora {room}", f"{serving} {room}"
    two = [UsersServer(tmp_path_factory.mktemp("server") / "log", flags) for flags in both]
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


def test_the_manuals_commands_serve_the_adapter_under_the_runs_template(servers, sums, llama):
    request = from_manual("curl").replace("http://127.0.0.1:30000", servers[1].url)
    tokenizer = transformers.AutoTokenizer.from_pretrained(sums / "final_ckpt")
    messages = json.loads(request.split("'")[-2])["messages"]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    said = []
    for name, model in (("base:sums", plain_model(llama, sums / "final_ckpt")), ("base", plain_model(llama))):
        answer = json.loads(subprocess.check_output(["sh", "-c", "curl" + request.replace("base:sums", name)]))
        wanted = model.generate(input_ids=ids, do_sample=False, max_new_tokens=20)[0, ids.shape[1] :]
        wanted = [token for token in wanted.tolist() if token not in model.generation_config.eos_token_id]
        said.append(answer["choices"][0]["message"]["content"] or "")
        assert said[-1] == tokenizer.decode(wanted, skip_special_tokens=True)
    assert said[0] != said[1]


def test_two_ranks_sample_ahead_on_both_servers_and_leave_them_as_they_were(servers, llama, tmp_path):
    on_two_ranks(tmp_path, {"run": flags(llama, tmp_path, f"{remote(servers)} --max_steps 5")})
    assert_sampled_by_checkpoints(llama, tmp_path, 1e-3)
    assert [row["rollout/staleness"] for row in metrics(tmp_path)] == [0, 1, 1, 1, 1]
    for server, own in zip(servers, ([], ["sums"]), strict=True):
        assert server.groups() > 8
        assert [one["id"] for one in Server(server.url, KEY).call("/v1/models")["data"][1:]] == own  # ours are gone


def test_a_slow_server_gets_less_of_the_work(servers, llama, tmp_path, monkeypatch):
    ask, one_at_a_time, before = Server.ask, asyncio.Lock(), []

    async def slowed(server, path, *args, **kwargs):
        if server.url == servers[0].url and path == "/generate":
            async with one_at_a_time:
                await asyncio.sleep(1)
        return await ask(server, path, *args, **kwargs)

    monkeypatch.setattr(Server, "ask", slowed)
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
    monkeypatch.setattr(process, "_START_SECONDS", 2)
    own = process.OwnServer(["sh", "-c", "sleep 60"], os.environ, tmp_path / "log")
    own.url = servers[0].url
    with pytest.raises(ServerError, match="did not start"):
        own.wait_until_ready()
    own.stop()
    assert healthy(servers[0].url)


@contextmanager
def engine_on(servers, model, folder):
    """An engine that serves the base model, with a prompt for it."""
    ranks.start()
    opts = Options.parse(flags(model, folder, remote(servers)))
    base = describe(opts)
    with closing(SglangEngine(base, [], opts)) as engine:
        yield engine, base, prompts.load(opts, base)[1].train[0]


class Parrot:
    """An environment that answers twice, once its gate is open."""

    def __init__(self, gate=None):
        self.heard, self.gate, self.reply = [], gate, Reply([], [], False)

    def next_turn(self):
        reply, turn = self.reply, Future()
        if reply.ids:
            self.heard.append(len(reply.ids))
            if not reply.finished or len(self.heard) == 3:
                turn.set_result(None)
                return turn
            reply.append_observation([7, 8, 9])
        self.turn = Turn(self.prompt, reply, 400 - len(reply.ids))
        turn.set_result(self.turn)
        return self.gate if self.gate and len(self.heard) == 1 else turn


def episodes(engine, base, prompt, environments):
    for environment in environments:
        environment.prompt = prompt
    request = Request(prompt, 1, environments=environments)
    engine.submit([request], Sampling(len(environments), 400, stop_ids=base.stop_ids))
    return request.replies


def test_a_slow_environment_holds_up_its_own_episode_and_the_drain(servers, llama, tmp_path):
    with engine_on(servers, llama, tmp_path) as (engine, base, prompt):
        slow, fast = Parrot(gate=Future()), Parrot()
        replies = episodes(engine, base, prompt, [slow, fast])
        drain = threading.Thread(target=engine.begin_update)
        drain.start()
        wait_for(lambda: len(fast.heard) == 3)
        assert len(slow.heard) == 1 and drain.is_alive()
        slow.gate.set_result(slow.turn)
        drain.join()
        assert len(slow.heard) == 3 and replies.done()

        broken = Parrot(gate=Future())
        broken.gate.set_exception(RunError("the environment ended"))
        with pytest.raises(RunError, match="the environment ended"):
            episodes(engine, base, prompt, [Parrot(gate=Future()), broken]).result()
        engine.begin_update()  # the episode that still waits is given up


def test_an_episode_outlives_its_server_and_no_environment_is_asked_twice(servers, llama, tmp_path, monkeypatch):
    ask, asked = Server.ask, []

    async def first_is_lost_after_two_calls(server, path, *args, **kwargs):
        asked.extend([server.url] if path == "/generate" else [])
        if len(asked) > 2 and server.url == asked[0]:
            raise server.failure("is gone")
        return await ask(server, path, *args, **kwargs)

    with engine_on(servers, llama, tmp_path) as (engine, base, prompt):
        unbroken = episodes(engine, base, prompt, [Parrot() for _ in range(4)]).result()
        monkeypatch.setattr(Server, "ask", first_is_lost_after_two_calls)
        environments = [Parrot() for _ in range(4)]
        replies = episodes(engine, base, prompt, environments).result()
    assert asked[0] == asked[1] != asked[-1]
    assert [reply.ids for reply in replies] == [reply.ids for reply in unbroken]
    for reply, environment in zip(replies, environments, strict=True):
        assert len(environment.heard) == len(set(environment.heard)) == 3 and reply.mask.count(0) == 6
        plain = plain_logprobs(plain_model(llama), {"prompt_ids": list(prompt.ids), "response_ids": reply.ids})
        torch.testing.assert_close(reply.written(reply.logprobs), reply.written(plain.tolist()), rtol=0, atol=1e-4)


def test_a_turn_ends_with_the_token_that_completes_a_stop_text(servers, llama, tmp_path):
    def sample(*stop_texts):
        request = Request(prompt, 1)
        engine.submit([request], Sampling(2, 150, stop_texts=stop_texts))
        return request.replies.result()

    with engine_on(servers, llama, tmp_path) as (engine, base, prompt):
        decode, free = base.tokenizer.decode, sample()[0]
        pieces = [decode(free.ids[start : start + 3]) for start in range(20, 140)]
        text = next(piece for piece in pieces if piece.isascii())
        stopped, other = sample("never said", text)
    length = next(count for count in range(150) if text in decode(free.ids[:count]))
    assert stopped.ids == free.ids[:length] and stopped.finished
    assert len(other.ids) == 150 and not other.finished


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
    monkeypatch.setattr(pool, "_QUIET_SECONDS", 1)
    monkeypatch.setattr(server_module, "_HEALTH_SECONDS", 2)
    after_steps(monkeypatch, {1: lambda: servers[0].send(signal.SIGSTOP)})
    with pytest.raises(RunError, match="no SGLang server is left.*has stalled"):
        run(llama, tmp_path, f"{remote(servers[:1])} --max_staleness 0 --sync_method adapter")


@pytest.fixture
def few_open_files():
    own = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, own[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, own)


def test_threads_and_sockets_stay_bounded_with_8192_replies(servers, llama, tmp_path, few_open_files):
    def sockets():
        port = int(servers[1].url.rpartition(":")[2])
        return sum(1 for link in psutil.Process().net_connections() if link.raddr and link.raddr.port == port)

    with engine_on(servers[1:], llama, tmp_path) as (engine, _, prompt):
        threads = threading.active_count()
        servers[1].send(signal.SIGSTOP)  # so that all of them are under way at once
        requests = [Request(prompt, seed) for seed in range(4096)]
        engine.submit(requests, Sampling(2, 1))
        wait_for(lambda: sockets() >= pool.MOST_IN_FLIGHT)
        time.sleep(1)
        assert sockets() <= pool.MOST_IN_FLIGHT + 1  # and the health check's
        assert threading.active_count() <= threads
    assert all(request.replies.exception(0) for request in requests)  # closing leaves nobody waiting
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 400


def test_a_sync_does_not_wait_for_a_server_that_is_shutting_down(servers, monkeypatch, capsys):
    """Its stopped scheduler leaves the call open, as one does that SIGTERM has ended. This uses the server up."""
    monkeypatch.setattr(server_module, "_KNOCK_SECONDS", 0.2)
    monkeypatch.setattr(server_module, "_SILENT_SECONDS", 1)
    servers[0].send(signal.SIGCONT)
    servers[0].wait()
    children = psutil.Process(servers[0].process.pid).children(recursive=True)
    for child in children:
        child.suspend()
    call = event_loop.start(Server(servers[0].url, KEY).ask("/flush_cache", {}))
    wait_for(lambda: "to answer /flush_cache" in capsys.readouterr().out, 30)
    assert not call.done()  # a server that is only slow is waited for
    servers[0].process.terminate()
    with pytest.raises(ServerError, match="did not answer /flush_cache"):
        call.result(200)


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


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("python: error while loading shared libraries: libcudart.so.13: cannot open shared object file", "libcudart"),
        ("RuntimeError: Could not find nvcc and default cuda_home does not exist", "set CUDA_HOME"),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "raise --engine_mem_util"),
        ("ModuleNotFoundError: No module named 'zmq'", "the package zmq is missing"),
        ("KeyError: 'rope'\nRuntimeError: a child has died", "KeyError: 'rope'"),
    ],
)
def test_a_failed_start_names_its_cause_above_the_log(said, cause, tmp_path):
    log = tmp_path / "log"
    log.write_text("CUDA out of memory, in an earlier launch\n")
    harmless = "Ignore import error when loading grok: libfoo.so: cannot open shared object file"
    own = process.OwnServer(["sh", "-c", 'echo "$0"; exit 1', f"{harmless}\n{said}"], os.environ, log)
    with pytest.raises(ServerError) as raised:
        own.wait_until_ready()
    own.stop()
    headline, _, tail = str(raised.value).partition("\n")
    assert "did not start. Likely cause: " in headline and cause in headline and tail.endswith(said)


FORKING_REWARD = """
import multiprocessing, time, zlib
pools = []
def score(response, answer, row):
    if not pools:
        pools.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,)))
        pools[0].start()
        open(__file__ + ".pid", "w").write(str(pools[0].pid))
    return zlib.crc32(response.encode()) % 100 / 100
"""


def test_a_run_that_fails_stops_its_server(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_START_SECONDS", 1)
    monkeypatch.setattr(process, "command", lambda *_: ["sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 60"])
    with pytest.raises(RunError, match="did not start"):
        run(llama, tmp_path / "run", "--engine_type sglang")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_our_bf16_server_is_checked_is_private_and_dies_with_its_trainer_even_if_a_reward_has_forked(model, tmp_path):
    """Two runs share it. The first leaves one projection out of its sync, and the second goes on until it is killed."""
    reward, log, out = tmp_path / "forking.py", tmp_path / "log", tmp_path / "run"
    reward.write_text(FORKING_REWARD)
    bf16 = "--engine_type sglang --bf16 --sync_method merged"
    # With sleep it sends every weight, and so replaces the probe that the first run has left in the server.
    endless = f"--enable_engine_sleep --max_steps 9999 --rewards {reward}:score --reward_workers 1"
    jobs = {
        "no_down_proj": flags(model("qwen2"), tmp_path / "broken", bf16),
        "endless": flags(model("qwen2"), out, f"{bf16} {endless}"),
    }
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, ROOT / "tests/sglang_runs.py", tmp_path / "jobs.json"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env["PYTHONPATH"] = f"{ROOT}{os.pathsep}{env['PYTHONPATH']}"
    with log.open("w") as file:
        trainer = psutil.Popen(command, stdout=file, stderr=file, env=env)
    family = [trainer]
    try:
        wait_for(lambda: (out / "global_step1_lora").exists() or trainer.poll() is not None)
        assert trainer.poll() is None, log.read_text()
        # The kinds before it have passed, so rounding alone does not trip the probe.
        assert "the sync is broken for down_proj" in (tmp_path / "broken/seen.json").read_text()
        assert not (tmp_path / "broken/metrics.jsonl").exists()
        family += trainer.children(recursive=True)
        server = server_of(trainer)
        servers_own = [server, *server.children(recursive=True)]
        key = server.environ()["SGLANG_ADMIN_API_KEY"]
        assert key not in server.cmdline()
        assert not {"MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"} & set(server.environ())
        links = [link for member in alive(servers_own) for link in member.net_connections()]
        assert {link.laddr.ip for link in links if link.status == "LISTEN"} == {"127.0.0.1"}

        trainer.kill()
        assert int((tmp_path / "forking.py.pid").read_text()) in [member.pid for member in family]
        wait_for(lambda: not alive(family), 30)
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        assert not any(key.encode() in file.read_bytes() for file in files)
    finally:
        for member in alive(family):
            member.kill()
