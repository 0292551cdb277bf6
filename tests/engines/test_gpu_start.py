"""The CUDA branches of start-up, with torch made to answer as it would on a GPU."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from gpu_checks import tiny
from safetensors.torch import load_file
from support import ROOT, flags, run

import engine
import lora
import train_colocate
from lora_grpo import event_loop, ranks
from lora_grpo.engines.sglang import engine as sglang_engine
from lora_grpo.engines.sglang import install, naming, process
from lora_grpo.engines.sglang.pool import Job, Replica, ServerPool
from lora_grpo.errors import RunError
from lora_grpo.model import loading
from lora_grpo.records import Request
from lora_grpo.runtime import hardware
from options import Options
from policy import describe

T4, A100, H100 = (7, 5), (8, 0), (9, 0)


@pytest.fixture
def gpu(monkeypatch, llama, tmp_path):
    """gpu(A100, "--flag") gives the options and the base of the third of four ranks."""

    def pretend(capability, more="", nvcc="13.0"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= A100)
        monkeypatch.setattr(ranks, "rank", lambda: 2)
        monkeypatch.setattr(ranks, "size", lambda: 4)
        monkeypatch.setenv("LOCAL_RANK", "2")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
        (tmp_path / "cuda/bin").mkdir(parents=True, exist_ok=True)
        (tmp_path / "cuda/bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {nvcc}, V{nvcc}.1'")
        (tmp_path / "cuda/bin/nvcc").chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / ("cuda" if nvcc else "nothing")))
        opts = Options.parse(flags(llama, tmp_path, f"--dtype auto --engine_type auto {more}"))
        return opts, describe(opts)

    return pretend


def all_linear(base):
    return lora.targets(base.skeleton(), lora.Settings(4))


def uses_sglang(opts, base, has_images=False):
    return engine.choose(opts, base, lora.Settings(4), all_linear(base), has_images).engine_type == "sglang"


RESOLVE = """
import json, sys
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args
from sglang.srt.arg_groups.model_overrides import qwen3_vl
qwen3_vl.is_sm90_supported, qwen3_vl.get_device_memory_capacity = lambda: major == 9, lambda device: 80 * 1024
resolved = []
for (major, minor), flags in json.loads(sys.argv[1]):
    facts = {"device_sm": 10 * major + minor, "device_capability": (major, minor)}
    with override_platform(is_cuda=True, has_flashinfer=True, is_hopper_with_cuda_12_3=major == 9, **facts):
        args = prepare_server_args([*flags, "--device", "cuda"])
        args.resolve_once()
        args.check_server_args()
        resolved.append(args.resolved_dict())
print(json.dumps(resolved, default=str))
"""


@pytest.mark.slow
def test_sglang_itself_accepts_and_resolves_our_cuda_flags(gpu, model, capsys, monkeypatch):
    def flags_for(capability, more, nvcc):
        opts, base = gpu(capability, more, nvcc)
        assert process.command(base, all_linear(base), opts)[1:3] == ["-m", "sglang.launch_server"]
        return capability, process.flags(base, all_linear(base), opts)

    big = "--sync_method adapter --enable_engine_sleep --engine_tp_size 2 --engine_mem_util 0.6"
    cases = [flags_for(H100, f"{big} --rollout_batch_size 48 --n_samples_per_prompt 8", nvcc="12.4")]
    assert "nvcc" not in capsys.readouterr().out
    cases.append(flags_for(A100, "--sync_method adapter --max_staleness 1 --rollout_batch_size 4096", nvcc=False))
    assert "No nvcc of CUDA 12.0 or newer" in capsys.readouterr().out
    cases.append(flags_for(H100, f"--pretrain {model('qwen3_vl')}", nvcc="11.8"))
    cases.append(flags_for(A100, f"--pretrain {model('gemma4')} --enable_engine_sleep", nvcc="13.0"))
    cases.append(flags_for(A100, "--load_in_4bit --sync_method adapter", nvcc="13.0"))
    monkeypatch.setenv("SGLANG_EXTRA_FLAGS", "--enable-deterministic-inference")
    cases.append(flags_for(H100, "", nvcc=False))
    env = os.environ | {"PYTHONPATH": str(ROOT / "sglang_cpu/shim")}
    result = subprocess.run([sys.executable, "-c", RESOLVE, json.dumps(cases)], env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "deprecated" not in result.stderr, result.stderr[-3000:]

    sleeper, bare, qwen3_vl, gemma4, nf4, exact = json.loads(result.stdout.splitlines()[-1])
    wanted = {"dtype": "bfloat16", "tp_size": 2, "base_gpu_id": 2, "mem_fraction_static": 0.6, "max_lora_rank": 4}
    wanted |= {"enable_memory_saver": True, "sampling_backend": "flashinfer", "max_running_requests": 24 * 8}
    assert {name: sleeper[name] for name in wanted} == wanted
    assert sleeper["cuda_graph_config"]["decode"]["max_bs"] == 24 * 8
    assert (bare["attention_backend"], bare["sampling_backend"]) == ("triton", "pytorch")
    assert (bare["max_running_requests"], bare["max_device_loras"], bare["enable_memory_saver"]) == (512, 3, False)
    assert (qwen3_vl["attention_backend"], qwen3_vl["decode_attention_backend"]) == ("fa3", None)
    assert gemma4["enable_weights_cpu_backup"] and not sleeper["enable_weights_cpu_backup"]
    assert nf4["load_format"] == nf4["quantization"] == "bitsandbytes" and nf4["enable_lora"]
    assert exact["attention_backend"] == "fa3"
    assert [sglang_engine._repeats(info) for info in (sleeper, bare, exact)] == [False, False, True]


@pytest.mark.parametrize(("repeatable", "seed"), [(True, 5), (False, None)])
def test_a_seed_goes_only_to_a_server_that_would_repeat_itself(repeatable, seed):
    sent = []

    async def ask(path, body, timeout):
        sent.append(body["sampling_params"]["sampling_seed"])
        return []

    pool = ServerPool()
    pool.replicas.append(Replica(SimpleNamespace(ask=ask), repeatable=repeatable))
    event_loop.run(pool.generate(Job(Request(None, 5), None), {"sampling_params": {"sampling_seed": 5}}))
    assert sent == [seed]


def test_the_server_can_preload_libcudart_and_has_no_expandable_segments(gpu, monkeypatch):
    gpu(A100)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    env = process.environment()
    assert not {"PYTORCH_CUDA_ALLOC_CONF", "LOCAL_RANK"} & set(env) and env["LD_LIBRARY_PATH"].startswith("/mine")
    assert str(Path(sys.executable).parent) in env["PATH"].split(os.pathsep)
    if not torch.version.cuda:
        pytest.skip("this torch came without CUDA's libraries")
    env["LD_PRELOAD"] = f"libcudart.so.{torch.version.cuda.split('.')[0]}"
    loaded = subprocess.run(["cat", "/proc/self/maps"], env=env, capture_output=True, text=True).stdout
    assert re.search(r"site-packages/nvidia/\w+/lib/libcudart", loaded)


@pytest.mark.parametrize(
    ("capability", "nvcc", "home"),
    [(A100, "11.8", "nvidia/cu13"), (A100, "12.4", "cuda"), ((12, 0), "12.4", "nvidia/cu13")],
)
def test_the_server_gets_pips_nvcc_in_place_of_one_too_old(gpu, monkeypatch, tmp_path, capability, nvcc, home):
    (tmp_path / "nvidia/cu13/bin").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/bin/nvcc").touch()
    monkeypatch.syspath_prepend(tmp_path)
    gpu(capability, nvcc=nvcc)
    assert process.environment()["CUDA_HOME"] == str(tmp_path / home)


def test_what_is_shared_is_allocated_outside_expandable_segments():
    read, write = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings
    before = read()
    try:
        write("max_split_size_mb:64,expandable_segments:True")
        with sglang_engine._shareable_memory():
            assert read() == "max_split_size_mb:64,expandable_segments:False"
        assert read() == "max_split_size_mb:64,expandable_segments:True"
    finally:
        write("expandable_segments:False")
        write(before)


@pytest.mark.parametrize(
    ("capability", "more", "reason"),
    [(T4, "", "a GPU this old"), (A100, "--dtype fp32", "--dtype fp32"), (A100, "", "installed without flashinfer")],
)
def test_auto_passes_over_an_sglang_that_would_crash(gpu, capsys, monkeypatch, capability, more, reason):
    find = importlib.util.find_spec
    monkeypatch.setattr(install, "_NEEDED_ON_GPU", ("flashinfer",))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "flashinfer" else find(name))
    opts, base = gpu(capability, more)
    assert base.dtype == (torch.float16 if capability == T4 else torch.float32 if more else torch.bfloat16)
    assert not uses_sglang(opts, base) and reason in capsys.readouterr().out
    with pytest.raises(RunError, match=f"{reason}.*use --engine_type builtin"):
        uses_sglang(*gpu(capability, f"{more} --engine_type sglang"))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "gpt_oss", "glm4"])
def test_a_family_that_overflows_fp16_gets_fp32_on_a_t4(gpu, model, tmp_path, family):
    folder = tiny.save(transformers.Glm4Config(**tiny.TEXT), tmp_path) if family == "glm4" else model(family)
    assert gpu(T4, f"--pretrain {folder}")[1].dtype == torch.float32


def test_bf16_on_a_t4_is_refused_before_any_weights_load_also_if_inherited(llama, tmp_path, monkeypatch):
    out = run(llama, tmp_path, "--dtype bf16 --max_steps 1")
    monkeypatch.setattr(hardware, "_on_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(loading.Base, "weights", None)
    for more in ({"load_checkpoint": True}, {"mode": "bench"}):
        with pytest.raises(RunError, match="compute capability 8.0 or more: give --dtype fp16"):
            train_colocate.main(Options.given(save_path=out, **more))


def test_sglang_takes_four_bits_only_if_asked_and_for_the_families_that_it_quantises_alike(gpu, model, monkeypatch):
    monkeypatch.setattr(install, "_NEEDED_ON_GPU", ())
    assert not uses_sglang(*gpu(A100, "--load_in_4bit"))
    assert uses_sglang(*gpu(A100, "--load_in_4bit --engine_type sglang"))
    with pytest.raises(RunError, match="for llama, qwen2, qwen3"):
        uses_sglang(*gpu(A100, f"--load_in_4bit --engine_type sglang --pretrain {model('qwen3_vl')}"))


def test_auto_takes_a_whole_sglang_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(install, "_NEEDED_ON_GPU", ())
    assert uses_sglang(*gpu(A100))
    with pytest.raises(RunError, match="must divide this machine's 4 ranks"):
        uses_sglang(*gpu(A100, "--engine_tp_size 3"))


@pytest.mark.parametrize(
    ("family", "more", "reason"),
    [
        ("sliding", "", "ignores this model's window of 8 tokens"),
        ("gemma3", "", "Gemma 3 image"),
        ("qwen3_moe", "--sync_method adapter", "experts.down_proj: use --sync_method merged, or --target_modules q_p"),
        ("gpt_oss", "--sync_method adapter", "an adapter on experts"),
        ("qwen3_5", "--sync_method adapter", "an adapter on in_proj_a"),
        ("gemma4", "--sync_method adapter", "cannot serve an adapter on"),
    ],
)
def test_what_sglang_would_serve_wrongly_is_refused_or_passed_over(gpu, model, monkeypatch, family, more, reason):
    monkeypatch.setattr(install, "_NEEDED_ON_GPU", ())
    pretrain = f"--pretrain {model(family)}"
    assert not uses_sglang(*gpu(A100, f"{pretrain} {more}"), has_images=True)
    with pytest.raises(RunError, match=reason):
        uses_sglang(*gpu(A100, f"{pretrain} {more} --engine_type sglang"), has_images=True)
    within_window = "--prompt_max_len 4 --generate_max_len 4"
    assert uses_sglang(*gpu(A100, f"{pretrain} {within_window}"))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4", "qwen3_5_moe"])
def test_a_family_that_needs_a_gpu_is_sent_as_the_file_that_sglang_starts_from(model, tmp_path, family):
    opts = Options.parse(flags(model(family), tmp_path, "--engine_type sglang"))
    base = describe(opts)
    with pytest.raises(RunError, match="needs a GPU"):
        uses_sglang(opts, base)
    sent = naming.published(base.skeleton(), base.weights().state_dict())
    for name, weight in load_file(model(family) / "model.safetensors").items():
        assert torch.equal(sent[name], weight)


@pytest.mark.parametrize(("capability", "idle"), [(A100, False), (T4, True)])
def test_a_run_keeps_out_cudnn_attention_tf32_and_triton_until_it_ends(gpu, capsys, capability, idle):
    def in_use():
        names = ("bmm", "_fused_rms_norm", "_fused_rms_norm_backward")
        tritons_bmm = any("torch/_native" in torch._C._dispatch_dump(f"aten::{name}") for name in names)
        return torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cudnn.conv.fp32_precision == "tf32", tritons_bmm

    before = in_use()
    opts, _ = gpu(capability, "--adam_offload" + (" --flash_attn" if idle else ""))
    with hardware.tuned_for_device(opts):
        assert not any(in_use())
    assert in_use() == before and all(before[:2])
    hardware.name_idle_flags(opts)
    assert ("No gain from --flash_attn with" in capsys.readouterr().out) == idle


@pytest.mark.parametrize(
    ("built", "fitting", "others"),
    [
        ("sm_75 sm_80 sm_90a", [(7, 5), (8, 9), (9, 0)], [(6, 0), (7, 0), (12, 0)]),
        ("sm_80 compute_90", [(8, 6), (12, 0)], [(7, 5)]),
        ("gfx90a gfx942", [(9, 4)], []),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_stops_the_run(gpu, monkeypatch, built, fitting, others):
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    for capability in fitting:
        gpu(capability)
        hardware.check_gpu_is_usable()
    for major, minor in others:
        gpu((major, minor))
        with pytest.raises(RunError, match=f"no kernels for this GPU .sm_{major}{minor}.*CUDA_VISIBLE_DEVICES="):
            hardware.check_gpu_is_usable()


def test_a_gpu_that_torch_cannot_use_stops_the_run(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A10, 535.54'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    hardware.check_gpu_is_usable()  # the suite hides GPUs on purpose
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    for version, cause in [("13.0", "CUDA 13.0, and says: The NVIDIA driver"), (None, "built without CUDA")]:
        monkeypatch.setattr(torch.version, "cuda", version)
        with pytest.raises(RunError, match=f"NVIDIA A10, driver 535.54.*{cause}.*CUDA_VISIBLE_DEVICES="):
            hardware.check_gpu_is_usable()


def test_a_rank_takes_its_gpu_before_nccl_and_frees_it_before_the_barrier(gpu, monkeypatch):
    gpu(A100)
    calls = []
    for name in ("set_device", "synchronize", "ipc_collect", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: calls.append((name, *args)))
    monkeypatch.setattr(ranks, "_gloo", None)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: calls.append(("join", backend)))
    monkeypatch.setattr(dist, "new_group", lambda backend, **_: backend)
    monkeypatch.setattr(dist, "barrier", lambda group: calls.append(("barrier", group)))
    ranks.start()
    ranks.free_gpu_cache()
    assert calls[:2] == [("set_device", torch.device("cuda", 2)), ("join", "nccl")]
    assert calls[2:] == [("synchronize",), ("ipc_collect",), ("empty_cache",), ("barrier", "gloo")]
