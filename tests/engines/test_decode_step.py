"""The built-in engine as a GPU runs it: steps of a fixed shape, replayed as graphs, several ahead of the host."""

import warnings
from dataclasses import replace

import pytest
import torch
from gpu_checks import sampling as checks
from gpu_checks.report import Report
from support import ONE_GRADIENT, assert_sampled_by_checkpoints, plain_model, replies, run, slow_but, worst_gap
from test_cuda_branches import CUDA, moved, prompt
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from worlds import THREE_TURNS, assert_plain_episodes

from lora_grpo.engines.builtin import engine as builtin
from lora_grpo.engines.builtin import kv_cache, sampler
from lora_grpo.engines.builtin.graphs import Graphs
from lora_grpo.engines.builtin.scheduler import Row
from lora_grpo.engines.builtin.shared_batch import SharedBatch
from lora_grpo.engines.builtin.step import Step
from lora_grpo.records import Reply, Request, Sampling, Turn
from options import Options
from policy import describe

STOPS = tuple("abcdefghijklmnop")
WAIT = "called a synchronizing CUDA operation"  # torch's words


class Tape(TorchDispatchMode):
    """A CUDA graph's meaning on any device: the same calls on the same memory, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        given = [x.untyped_storage()._cdata for x in tensors(args) if not x.is_mkldnn]
        if not (function.is_view and all(x.untyped_storage()._cdata in given for x in tensors(output))):
            self.calls.append((function, args, kwargs or {}, output))
        return output

    def replay(self):
        for function, args, kwargs, output in self.calls:
            for old, new in zip(tensors(output), tensors(function(*args, **kwargs)), strict=True):
                old.copy_(new)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.fixture
def tapes(monkeypatch):
    """One for each step that is called."""
    found, call = [], Step.__call__

    def recorded(step):
        with Tape() as tape:
            call(step)
        found.append(tape)

    monkeypatch.setattr(Step, "__call__", recorded)
    return found


@pytest.fixture
def captures(monkeypatch):
    """The engine takes a GPU's ways on the CPU. Gives a count of its replays for each graph."""
    counts, begin = [], Graphs.__init__

    def capture(graphs, step):
        before, number = [tensor.clone() for tensor in step.changes()], len(counts)
        with Tape() as tape:
            step()
        for tensor, value in zip(step.changes(), before, strict=True):
            tensor.copy_(value)  # a capture runs nothing
        counts.append(0)
        return lambda: (tape.replay(), counts.__setitem__(number, counts[number] + 1))

    monkeypatch.setattr(Graphs, "__init__", lambda graphs, enabled: begin(graphs, True))
    monkeypatch.setattr(Graphs, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(kv_cache, "few_shapes", lambda device: True)
    monkeypatch.setattr(kv_cache, "_LEAST_GPU_WIDTH", 8)
    monkeypatch.setattr(sampler, "noise", sampler._hashed)
    monkeypatch.setattr(builtin, "_room_to_keep", lambda device: 2**30)
    return counts


def engine_of(folder, **more):
    base = describe(Options(pretrain=str(folder), **more))
    return base, checks.started(base, base.weights())


@pytest.mark.parametrize(
    ("family", "more"),
    slow_but(
        [("qwen3", {})],
        [("qwen3", {}), ("qwen2", {"load_in_4bit": True})]
        + [(family, {}) for family in ("qwen2_5_vl", "qwen3_5_moe", "gpt_oss", "gemma4")],
    ),
)
def test_a_step_on_a_gpu_leaves_the_host_alone_and_has_the_same_shapes_at_every_token(
    model, tapes, monkeypatch, family, more
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    base, engine = engine_of(model(family), dtype="bf16", **more)
    sampling = Sampling(3, 40, 0.7, 0.9)
    requests = [Request(prompt(number), number) for number in (1, 2)]
    rows = [
        Row(one, sampler.RequestRng(0, 0), None, Turn(one.prompt, Reply([], [], False), 40)) for one in requests * 3
    ]
    adapter = checks.random_adapter(base, 8, 0)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():  # reading a value back would raise
        moved(engine._model, CUDA)
        engine._serve({name: torch.empty(x.shape, dtype=x.dtype, device=CUDA) for name, x in adapter.items()}, 2.0)
        engine._sampler._gpu_capacity(requests, sampling)
        batch = engine._sampler._batch(6, 40)
        batch.read(rows, [])
        for row in rows:
            row.turn.reply.ids += [7]
        for going in (rows, rows[1:]):
            noise = sampler.noise([row.rng for row in going], 2, batch.noise_width, CUDA)
            tokens, logps = batch.steps(going, noise, sampling)
            for row in going:
                row.turn.reply.ids += [7] * 20
    assert tokens.shape == logps.shape == (2, 5) and logps.dtype == torch.float32
    on_device = [[call for call in tape.calls if tensors(call[3])] for tape in tapes]
    assert all(x.is_cuda or not x.ndim for calls in on_device for call in calls for x in tensors(call[1:]))
    # The first one may also lay out the experts' adapter.
    second, *later = ([(call[0], [x.shape for x in tensors(call[1:])]) for call in calls] for calls in on_device[1:])
    assert len(second) > 50 and later == [second, second]


def test_the_trial_before_a_capture_reads_no_mask_back(model, captures, tapes):
    """transformers looks at a recurrent layer's mask, unless it takes the step for a capture or the mask is fake."""
    checks.sampled(engine_of(model("qwen3_5"), dtype="fp32")[1], [[1, 2, 3]], Sampling(2, 2))
    trial, capture = ([call for call in tape.calls if isinstance(call[3], bool)] for tape in tapes)
    assert not trial and capture  # the tape is no capture to transformers


@pytest.mark.parametrize(
    ("family", "more"),
    slow_but([("qwen3", "")], [("qwen3", ""), ("gemma2", ""), ("qwen3_5_moe", ""), ("llama", "--enable_engine_sleep")]),
)
def test_graphs_sample_the_new_weights_after_a_sync(model, tmp_path, captures, capsys, family, more):
    out = run(model(family), tmp_path, f"--sync_method adapter --generate_max_len 30 --top_p 0.95 {more}")
    assert_sampled_by_checkpoints(model(family), out)
    assert sum(captures) > 30 and "without CUDA graphs" not in capsys.readouterr().out


def test_graphs_outlive_a_sync_of_the_adapter(llama, captures):
    base, engine = engine_of(llama, dtype="fp32")
    found, made = [], []
    for version in (0, 1, 0):
        engine.load_adapter(checks.random_adapter(base, 4, version), 2.0)
        found.append(checks.sampled(engine, [[1, 2, 3]], Sampling(2, 8)))
        made.append(len(captures))
    assert found[0] == found[2] != found[1] and made == [1, 1, 1] and captures[0] > 14


@pytest.mark.slow
@pytest.mark.parametrize("name", ["graphs/4bit", "graphs/long"])  # the other kinds of layer are sampled above
def test_check_gpu_compares_graphs_with_the_plain_step(tmp_path, captures, capsys, name):
    checks.check_graphs([name], tmp_path, Report(tmp_path / "report.txt"))
    assert capsys.readouterr().out.startswith("ok ") and sum(captures) > 50


@pytest.mark.parametrize("family", slow_but(["llama"], ["llama", "qwen3_5"]))
def test_episodes_come_back_past_tokens_that_were_thrown_away(model, tmp_path, captures, monkeypatch, family):
    sizes, steps = [], SharedBatch.steps
    monkeypatch.setattr(builtin, "_GPU_ROWS", 8)  # of 12 episodes
    monkeypatch.setattr(SharedBatch, "steps", lambda *given: sizes.append(len(given[1])) or steps(*given))
    assert_plain_episodes(model(family), run(model(family), tmp_path, f"{ONE_GRADIENT} {THREE_TURNS}"))
    assert sum(captures) > 10 and max(sizes) <= 8


@pytest.mark.slow
def test_steps_ahead_and_a_small_batch_change_no_reply(llama, tmp_path, captures, monkeypatch):
    more = "--max_steps 1 --rollout_batch_size 9 --n_samples_per_prompt 2 --generate_max_len 40"
    more += f" --stop {' '.join(STOPS)}"
    ahead = replies(run(llama, tmp_path / "ahead", more), 1)
    monkeypatch.setattr(builtin, "_GPU_ROWS", 6)
    refilled = replies(run(llama, tmp_path / "refilled", more), 1)
    monkeypatch.setattr(kv_cache, "few_shapes", lambda device: False)
    single = replies(run(llama, tmp_path / "single", more), 1)
    ids = [[reply["response_ids"] for reply in found] for found in (ahead, refilled, single)]
    assert ids[0] == ids[1] == ids[2] and any(reply["response"].endswith(STOPS) for reply in ahead)
    assert worst_gap(plain_model(llama), ahead + refilled) < 1e-4


@pytest.mark.filterwarnings(f"ignore:{WAIT}")
@pytest.mark.parametrize("why", ["cannot be captured (no room)", "differs from the plain step", "back to the host"])
def test_the_engine_goes_on_without_graphs_and_says_why(llama, captures, monkeypatch, capsys, why):
    def capture(graphs, step):
        if "captured" in why:
            raise RuntimeError("no room")
        return lambda: None

    _, plain = engine_of(llama, dtype="fp32")
    plain.graphs.enabled = False
    monkeypatch.setattr(Graphs, "_capture", capture)
    if "host" in why:
        call = Step.__call__
        monkeypatch.setattr(Step, "__call__", lambda step: (call(step), warnings.warn(WAIT, stacklevel=1)))
    _, engine = engine_of(llama, dtype="fp32")
    assert checks.sampled(engine, [[1, 2]], Sampling(2, 12)) == checks.sampled(plain, [[1, 2]], Sampling(2, 12))
    assert capsys.readouterr().out.count(why) == 1 and not engine.graphs.enabled


@pytest.mark.parametrize(("prompts", "n", "agent"), [(128, 1, 0), (9, 4, 0), (6, 2, 200)])
def test_a_gpus_kv_cache_stays_within_its_budget_with_all_its_padding(llama, monkeypatch, prompts, n, agent):
    monkeypatch.setattr(kv_cache, "few_shapes", lambda device: True)
    monkeypatch.setattr(builtin, "_LOGIT_BYTES", 0)
    a_token, held, arrange = 2 * 2 * 2 * 16 * 4, [], SharedBatch._arrange

    def noted(batch, rows, *more):
        arrange(batch, rows, *more)
        stored = [
            *batch.cache._memory.values(),
            *(x for cache in batch._prefix_caches for xs in cache._memory.values() for x in xs),
        ]
        held.append((sum(x.nbytes for x in stored), len(rows)))

    monkeypatch.setattr(SharedBatch, "_arrange", noted)
    base = describe(Options(pretrain=str(llama), dtype="fp32"))
    engine = checks.started(base, base.weights(), cache_bytes=4000 * a_token)
    requests = [Request(replace(prompt(0), ids=[row] * 30), row, longest_own_prompt=agent) for row in range(prompts)]
    engine.submit(requests, Sampling(n, 50, stop_ids=tuple(range(10))))
    assert all(len(request.replies.result()) == n for request in requests)
    assert max(size for size, _ in held) <= 4000 * a_token and n < max(rows for _, rows in held) < prompts * n
