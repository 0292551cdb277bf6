"""The command line, as users meet it."""

import base64
import dataclasses
import http.server
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import tomllib

import datasets
import pytest
from PIL import Image
from support import ROOT, adapter, assert_close, flags, metrics, replies, run, torchrun, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_colocate
from lora_grpo.errors import RunError
from lora_grpo.runtime import files
from options import Options

NAMES = [f"--{option.name}" for option in dataclasses.fields(Options)]


def test_help_lists_every_flag_and_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train_colocate.py", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and all(name in result.stdout for name in NAMES)
    assert not re.findall(r"\| +(torch|transformers|datasets|numpy|PIL|yaml|psutil)$", result.stderr, re.M)


def test_help_opens_with_a_dozen_flags_and_the_names_that_mislead(capsys):
    with pytest.raises(SystemExit):
        Options.parse(["--help"])
    _, _, common, misleading, *_ = capsys.readouterr().out.split("\n\n")
    assert len(re.findall(r"(?m)^  --", common)) == 12 and "--prompt_data" in common
    assert re.findall(r"(?m)^  (--\w+)", misleading) == ["--num_episodes", "--max_epochs"]


def test_the_wheel_holds_every_module():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert sorted(packaged) == sorted(file.stem for file in ROOT.glob("*.py"))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--lora_rnak 4", "did you mean --lora_rank"),
        ("--n_samples_per_prompt 1", "at least 2"),
        ("--rollout_batch_size 0", "at least 1"),
        ("--train_batch_size 5", "must divide the step's 12 replies"),
        ("--temperature nan", "above 0"),
        ("--engine_type vllm", "invalid choice"),
        ("--rewards model", "needs a --reward_pretrain"),
        ("--max_staleness 1 --enable_engine_sleep", "cannot sample ahead"),
        ("--engine_type auto --engine_url http://127.0.0.1:1 --sync_method merged", "use --sync_method adapter"),
        ("--engine_type auto --engine_url http://127.0.0.1:1 --init_lora_weights pissa", "rewrites the base"),
        ("--engine_type sglang --engine_tp_size 2", "must divide this machine's 1 ranks"),
        ("--engine_type sglang --sync_method adapter --target_modules q_proj", "use --sync_method merged"),
        ("--engine_type sglang --sync_method adapter --target_modules up_proj", "use --sync_method merged"),
        ("--pretrain /no/such/model", "no such folder"),
        ("--prompt_data /no/such/data", "no data file or folder"),
        ("--mode export", "needs the --save_path of a run"),
        ("--checkpoint best", "use --load_checkpoint"),
        ("--teacher big --n_samples_per_prompt 1", "at least 2"),
        ("--lora_rank 1.5", "takes a whole number"),
        ("--use_gspo perhaps", "takes true or false"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(llama, tmp_path, more, message):
    with pytest.raises(RunError, match=message):
        run(llama, tmp_path, more)


def launcher(model, out, more, ranks=2):
    """The command of a shipped launcher, and its environment."""
    command = [ROOT / "scripts/run_grpo_gsm8k_lora.sh", *flags(model, out, f"--prompt_data arithmetic {more}")]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    return {"args": command, "env": os.environ | {"GPUS_PER_NODE": str(ranks), "PATH": path}, "text": True}


@pytest.mark.slow
@pytest.mark.parametrize(("more", "cause"), [("--n_samples_per_prompt 1", "at least 2"), ("--prompt_data /no", "/no")])
def test_two_ranks_give_one_message_and_it_comes_last(llama, tmp_path, more, cause):
    result = subprocess.run(**launcher(llama, tmp_path, more), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert result.returncode and result.stdout.count("error: ") == 1 and "Traceback" not in result.stdout
    assert re.fullmatch(f"error: .*{cause}.*", result.stdout.splitlines()[-1])


@pytest.mark.slow
def test_a_signal_to_a_launcher_reaches_the_ranks(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "os.write(1, b'ready\\n')\n"
        "signal.sigwait([signal.SIGTERM])\n"
        "os.write(1, b'told\\n')\n"
    )
    line = f"source {ROOT}/scripts/_venv.sh; launch --standalone --nproc-per-node 2 {tmp_path}/rank.py"
    how = launcher("", "", "") | {"args": ["bash", "-c", line]}
    with subprocess.Popen(**how, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        process.send_signal(signal.SIGTERM)
        out, err = process.communicate(timeout=120)
    assert out == "told\n" * 2 and process.returncode == 143 and "Traceback" not in err


def test_a_second_run_cannot_train_in_the_same_folder(llama, tmp_path):
    run(llama, tmp_path, "--max_steps 1")
    with files.claim(tmp_path), pytest.raises(RunError, match="another run is training"):
        run(llama, tmp_path, "--load_checkpoint")


def test_a_run_writes_what_the_docs_promise(llama, tmp_path):
    out = run(llama, tmp_path, "--use_kl_loss --eval_steps 2 --max_eval_samples 3")
    tags = {
        "rollout": "reward reward_std reward_score reward_failures response_len truncated tied_groups staleness",
        "actor": "loss grad_norm lr entropy clip_frac kl",
        "sync": "logprob_gap kept bytes",
        "time": "step rollout train sync wait",
        "perf": "tokens_per_s memory_gb",
    }
    promised = {f"{area}/{tag}" for area, names in tags.items() for tag in names.split()}
    assert set(metrics(out)[1]) == {"step"} | promised
    page = (ROOT / "docs/reference/files.md").read_text()
    assert [name for name in (*promised, *replies(out, 1)[0]) if f"`{name}`" not in page] == ["rollout/reward_score"]
    assert [row["step"] for row in metrics(out) if "eval/arithmetic/accuracy/mean@1" in row] == [0, 2, 3]
    saved = json.loads((out / "options.json").read_text())
    assert saved["train_batch_size"] == 12 and "torch" in saved["versions"]
    text = EventAccumulator(str(out / "tensorboard")).Reload().Tensors("samples/0/text_summary")[0]
    shown = text.tensor_proto.string_val[0].decode()
    assert "user: What is" in shown and all(line.startswith("    ") for line in shown.splitlines())


@pytest.mark.slow
def test_a_lightrft_launch_line_runs_and_its_wandb_key_stays_secret(model, tmp_path):
    Image.new("RGB", (60, 90), "red").save(png := io.BytesIO(), "PNG")
    row = {
        "prompt": [{"role": "user", "content": "<image>Find x."}],
        "images": [{"bytes": png.getvalue(), "path": None}],
    }
    row |= {"reward_model": {"ground_truth": "7"}, "extra_info": {"label": "geo3k_rule"}}
    for split in ("train", "test"):
        datasets.Dataset.from_list([row] * 2).to_parquet(tmp_path / f"{split}.parquet")
    key, out = "0123456789abcdef" * 2 + "01234567", tmp_path / "run"
    line = f"""--pretrain {model("qwen2_5_vl")} --prompt_data {tmp_path} --save_path {out} --ckpt_path {out}
        --fsdp --bf16
        --zero_stage 3 --apply_chat_template --rm_use_engine --mixed_mm_data --reward_pretrain {{}} --save_trajectories
        --print_replay_buffer_stats --micro_rollout_batch_size 8 --micro_train_batch_size 4
        --train_batch_size 8
        --rollout_batch_size 2 --advantage_estimator group_norm --max_epochs 1 --num_episodes 1 --generate_max_len 8
        --use_kl_loss --kl_estimator k3 --input_key prompt --images_key images --label_key label --eval_split test
        --flash_attn --gradient_checkpointing --engine_mem_util 0.6 --enable_engine_sleep --l2 1.0e-2 --freeze_prefix
        --adam_offload --limit_mm_image_per_prompt 10 --use_wandb {key} --wandb_project p --lora_rank 4"""
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    result = subprocess.run(
        torchrun(1, ROOT / "train_colocate.py", *line.split()), env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Not needed here") == 1 and replies(out, 1)[0]["answer"] == "7"
    assert json.loads((out / "options.json").read_text())["rewards"] == ["accuracy=0.9", "format=0.1"]
    assert b"rollout/reward_format" in next(out.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert key not in result.stdout + result.stderr
    assert [file for file in out.rglob("*") if file.is_file() and key.encode() in file.read_bytes()] == []


def test_wandbs_modes_are_not_taken_for_keys_and_offline_is_remembered(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.delenv("WANDB_MODE", raising=False)
    (tmp_path / "c.yaml").write_text("use_wandb: offline\n")
    assert Options.parse(["--config", f"{tmp_path}/c.yaml"]).use_wandb == "offline"
    assert [Options.parse(["--use_wandb", word]).use_wandb for word in ("disabled", "online")] == [False, True]
    with pytest.raises(RunError, match="takes true, false, offline") as refused:
        Options.parse(["--use_wandb", "ofline"])
    assert "ofline" not in str(refused.value) and "WANDB_API_KEY" not in os.environ
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert Options.parse(["--use_wandb"]).use_wandb == "offline"


def test_a_login_in_an_engine_url_goes_to_its_server_and_nowhere_else(llama, tmp_path, monkeypatch, capsys):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_error(500)

    seen, server = [], http.server.HTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://me:hunter2%2F@127.0.0.1:{server.server_port}"
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY", raising=False)
    monkeypatch.setattr(sys, "argv", ["train", *flags(llama, tmp_path, f"--engine_type auto --engine_url {url}")])
    with pytest.raises(RunError, match="refused /server_info") as refused:
        train_colocate.main(opts := Options.parse())
    server.shutdown()
    assert seen == ["Basic " + base64.b64encode(b"me:hunter2/").decode()]
    assert "hunter2" not in f"{refused.value}{opts}{sys.argv}{Options(engine_url=(url,))}{capsys.readouterr()}"


def test_defaults_that_follow_other_flags():
    assert Options.parse([]).generate_max_len == 20 and Options.parse(["--prompt_data", "x"]).num_episodes == 1
    assert Options.parse(["--max_staleness", "1"]).sync_method == "adapter" and Options.parse([]).sync_method == "auto"
    assert Options.parse(["--target_modules", "q_proj,k_proj", "v_proj"]).target_modules == (
        "q_proj",
        "k_proj",
        "v_proj",
    )


def test_python_gives_what_the_command_line_gives(tmp_path):
    line = f"--use_gspo --policy_loss cispo --max_staleness 1 --rewards format=2 --l2 1 --bf16 --save_path {tmp_path}"
    given = Options.given(
        use_gspo=True, policy_loss="cispo", max_staleness=1, rewards="format=2", l2=1, bf16=True, save_path=tmp_path
    )
    assert given == Options.parse(line.split()) and (given.sync_method, given.max_steps) == ("adapter", 20)
    assert Options.given(teacher="big", n_samples_per_prompt=1).train_batch_size == 8
    assert Options.given(environment="game.py:Game").generate_max_len == 512
    for wrong, message in [({"lr": 1}, "actor_learning_rate"), ({"dtype": "fp8"}, "choice"), ({"seed": []}, "number")]:
        with pytest.raises(RunError, match=message):
            Options.given(**wrong)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("--learning_rate 1", "--actor_learning_rate"),
        ("--num_train_epochs 1", "--num_episodes"),
        ("--model x", "--pretrain"),
        ("--lora-rank 4", "--lora_rank"),
        ("--temprature 1", "--temperature"),
        ("data.train_batch_size=8", "--rollout_batch_size"),
        ("+actor_rollout_ref.rollout.n=8", "--n_samples_per_prompt"),
        *[(wrong, None) for wrong in ("--top_k 5", "--min_pixels 9", "--use_grpo", "--eval_batch_size 2")],
        ("critic.optim.lr=1e-5", None),
    ],
)
def test_a_wrong_flag_suggests_only_one_that_does_the_same_job(wrong, right):
    with pytest.raises(RunError, match=f"did you mean {right}\\?$" if right else "see --help$"):
        Options.parse(wrong.split())


@pytest.mark.parametrize(
    ("flag", "missing"),
    [
        ("--init_kl_coef 0.01", "--use_kl_loss"),
        ("--kl_estimator k2", "--use_kl_loss"),
        ("--teacher_coef 2", "--teacher big"),
        ("--max_turns 2", "--tools t.py:f"),
        ("--brevity_chars 9", "--rewards brevity=0.1"),
        ("--overlong_buffer_len 2", "--overlong_buffer"),
        ("--dynamic_sampling_tries 2", "--dynamic_sampling"),
        ("--wandb_project p", "--use_wandb"),
        ("--save_best --eval_steps 0", "--eval_steps 5"),
        ("--bench_latest", "--mode bench"),
        ("--l2 1 --mode bench", "--mode train"),
        ("--eps_clip_high 0.28", "--max_epochs 2"),
        ("--old_from_engine", "--train_batch_size 8"),
        ("--eps_clip 0.1 --eps_clip_high 4 --policy_loss cispo --max_epochs 2", "--policy_loss ppo"),
        ("--advantage_estimator rloo --teacher big", "--rewards accuracy"),
    ],
)
def test_a_flag_without_effect_names_what_is_missing(flag, missing, capsys):
    Options.parse(flag.split())
    assert re.fullmatch(f"{flag.split()[0]} has no effect without .*{missing.split()[0]}.*\n", capsys.readouterr().out)
    Options.parse(f"{flag} {missing}".split())
    assert capsys.readouterr().out == ""


def blocks(page):
    return re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_typed_and_flags_override_it(tmp_path, encoding):
    more = "system_prompt: No\nwandb_run_name: 010\ninit_lora_weights: false\nprompt_data: [é, b]\nlora_alpha: null\n"
    (tmp_path / "c.yaml").write_text(blocks("reference/options.md")[0] + more, encoding, newline="\r\n")
    line = """--lora_rank 8 --actor_learning_rate 1e-5 --rewards accuracy=0.9 format=0.1 --system_prompt No
        --wandb_run_name 010 --init_lora_weights false --prompt_data é,b"""
    wanted = Options.parse([*line.split(), "--chat_template_kwargs", '{"enable_thinking": false}'])
    assert Options.parse(f"--lora_rank 8 --config {tmp_path}/c.yaml --use_kl_loss false".split()) == wanted


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "learning_rate: 1", "learning_rate in .*c.yaml; did you mean --actor_learning_rate"),
        ("c.yaml", "a: [", "c.yaml: .*line 1"),
        ("c.yaml", "- a", "must hold options by name"),
        ("c.json", '{"seed": 1,}', "c.json: .*line 1"),
        ("c.json", '{"lora_rank": 0}', "at least 1"),
        ("c.json", "[" * 100_000, "cannot read"),
    ],
    ids=range(6),
)
def test_a_wrong_config_is_refused_with_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=message):
        Options.parse(["--config", str(tmp_path / name)])


def test_a_runs_options_repeat_it_and_are_inherited(llama, tmp_path, capsys):
    old = run(llama, tmp_path / "old", "--max_steps 1 --reply_prefix So --max_staleness 1")
    capsys.readouterr()
    again = Options.parse(f"--config {old}/options.json --save_path new --n_samples_per_prompt 5".split())
    assert (again.reply_prefix, again.lora_alpha, again.train_batch_size, again.ckpt_path) == ("So", 12, 15, "")
    for source in (f"--save_path {old}", f"--checkpoint {old}/final_ckpt", f"--config {old}/options.json"):
        bench = Options.parse(f"--mode bench {source}".split())
        assert (bench.pretrain, bench.reply_prefix, bench.max_staleness) == (str(llama), "So", 0)
    assert capsys.readouterr().out == ""


def test_a_resume_that_forgets_its_flags_goes_on_as_the_run_was(llama, tmp_path):
    more = "--seed 3 --use_gspo --use_kl_loss --reply_prefix So --temperature 0.8"
    whole, part = (run(llama, tmp_path / str(steps), f"{more} --max_steps {steps}") for steps in (2, 1))
    train_colocate.main(Options.parse(f"--save_path {part} --load_checkpoint --max_steps 2".split()))
    assert_close(adapter(part), adapter(whole), 0)


def as_a_user(folder, *command):
    """Run in a folder whose files have our modules' names, with ours behind it on the path, as when installed."""
    for module in ROOT.glob("*.py"):
        if module.stem != "train_colocate" and not (folder / module.name).exists():
            (folder / module.name).write_text("MINE = True\n")
    env = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


def migration(model):
    return [block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)) for block in blocks("migrating.md")[1:]]


@pytest.mark.slow
def test_the_trl_script_of_the_docs_runs_in_trl_and_here(llama, tmp_path):
    rewards, theirs, ours = migration(llama)[:3]
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {n}?"}], "solution": f"It is {n}"} for n in range(120, 128)
    ]
    write_lines(tmp_path / "train.jsonl", rows)
    (tmp_path / "rewards.py").write_text(rewards)
    (tmp_path / "both.py").write_text(theirs + ours)  # one process, which saves importing torch twice
    as_a_user(tmp_path, sys.executable, "both.py")
    assert (tmp_path / "runs/trl/checkpoint-2").exists()
    logged = metrics(tmp_path / "runs/from_trl")
    assert [row["step"] for row in logged] == [1, 2] and logged[0]["rollout/reward_digits_reward"] > 0


@pytest.mark.slow
def test_the_verl_line_of_the_docs_is_translated_and_runs(llama, tmp_path):
    score, theirs, ours = migration(llama)[3:]
    with pytest.raises(RunError) as refused:
        Options.parse([word for word in theirs.split() if "=" in word])
    suggested = set(re.findall(r"--[\w-]+", str(refused.value)))
    assert suggested - {"--advantage_estimator"} == set(re.findall(r"--[\w-]+", ours))
    for split, numbers in (("train", range(4)), ("test", range(4, 6))):
        chats = [[{"role": "user", "content": f"What is {n}?"}] for n in numbers]
        rows = [{"prompt": chat, "data_source": "sums", "reward_model": {"ground_truth": "1"}} for chat in chats]
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"{split}.parquet")
    (tmp_path / "score.py").write_text(score)
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["lora-grpo"].split(
        ":"
    )
    command = [sys.executable, "-c", f"from {module} import {function}; {function}()"]
    as_a_user(tmp_path, *command, *ours.replace("\\", "").split()[1:])
    last = metrics(tmp_path / "runs/from_verl")[-1]
    assert last["step"] == 1 and last["actor/grad_norm"] > 0 and "rollout/reward_compute_score/acc" in last
