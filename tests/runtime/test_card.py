"""Model cards: what they say, what they keep to themselves, and that their lines and the manual's work."""

import json
import re
import shlex
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects
from markdown_it import MarkdownIt
from support import REWARD, ROOT, flags, lines, metrics, plain_logprobs, plain_model, run, write_lines

import train_colocate
from lora_grpo.logs import card
from options import Options
from policy import describe

SYSTEM = "It's\n```\n---\n# Heading {{ 1 + 1 }} <script>x</script>\n````"
NAME = "a|b <i>*c*[d](e)"


def export(out, *more):
    train_colocate.main(Options.parse(["--mode", "export", "--save_path", str(out), *more]))


def blocks(folder):
    return MarkdownIt().enable("table").parse(ModelCard.load(folder / "README.md").text)


def loaded_as_it_says(folder, base, monkeypatch):
    [code] = (block.content for block in blocks(folder) if block.info == "python")
    monkeypatch.chdir(folder)
    names = {}
    exec(re.sub(r"(?m)^base = .*", f"base = {str(base)!r}", code), names)
    return names


@pytest.fixture(scope="module")
def out(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private_place")
    data = write_lines(folder / f"{NAME}.jsonl", [{"question": f"q{number}"} for number in range(12)])
    more = ["--prompt_data", str(data), "--system_prompt", SYSTEM, "--wandb_run_name", "hush"]
    line = f"--rewards {REWARD}=2 format --eval_holdout 3 --eval_steps 1 --eval_n_samples 2 --save_best"
    train_colocate.main(Options.parse([*flags(llama, folder / "run", line), *more]))
    export(folder / "run")
    return folder / "run"


@pytest.mark.parametrize("name", ["final_ckpt", "best_ckpt", "merged"])
def test_a_card_has_the_scores_and_no_path_and_its_lines_load_the_model(out, llama, name, monkeypatch):
    adapter = out / name.replace("merged", "final_ckpt")
    step, text = json.loads((adapter / "resume.json").read_text())["step"], (out / name / "README.md").read_text()
    before, after = (metrics(out)[row][f"eval/{NAME}/reward/mean@2"] for row in (0, step))
    assert f"/reward/mean@2 | {before:.3f} | {after:.3f} |" in text and f"| step {step} |" in text
    assert "--rewards noisy_reward.py:score=2 format\n" in text and "--lora_rank 4\n" in text
    assert not any(word in text for word in (str(ROOT), llama.parent.name, "private_place", "/tmp", "hush"))
    data = ModelCard(text).data
    assert (data.base_model, data.datasets) == (None, None)
    assert data.library_name == ("transformers" if name == "merged" else "peft")
    names, ids = loaded_as_it_says(out / name, llama, monkeypatch), torch.arange(30)[None]
    torch.testing.assert_close(names["model"](ids).logits, plain_model(llama, adapter)(ids).logits, atol=1e-4, rtol=0)
    assert names["messages"] == [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "..."}]
    assert name == "merged" or "dtype='float32'" in text


def test_transformers_alone_loads_the_adapter_on_its_base(out, llama):
    found, ids = transformers.AutoModelForCausalLM.from_pretrained(out / "final_ckpt"), torch.arange(30)[None]
    torch.testing.assert_close(found(ids).logits, plain_model(llama, out / "final_ckpt")(ids).logits)


def test_the_users_text_stays_text(out):
    found = blocks(out / "final_ckpt")
    inline = [child for block in found for child in block.children or ()]
    assert {child.type for child in inline} == {"text"} and f"Data: {NAME}.jsonl" in [one.content for one in inline]
    assert [block.tag for block in found if block.type == "heading_open"] == ["h1", "h2", "h2", "h2"]
    assert f"{NAME}/reward/mean@2" in [child.content for child in inline]
    python, options = (block.content for block in found if block.type == "fence")
    assert SYSTEM in shlex.split(options) and "html_block" not in [block.type for block in found]


def test_hub_names_are_linked_and_relative_paths_are_not(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clients/acme").mkdir(parents=True)
    base = describe(Options(pretrain=str(llama)))
    base.name = "some/model"
    url = "http://me:password@inside:1"
    opts = Options(pretrain=base.name, prompt_data="openai/gsm8k:main,clients/acme", engine_url=(url,))
    card.write(tmp_path, {"card": card.facts(base, opts), "step": 7})
    written = ModelCard.load(tmp_path / "README.md")
    assert (written.data.base_model, written.data.datasets) == ("some/model", ["openai/gsm8k"])
    assert "--prompt_data openai/gsm8k:main,acme\n" in written.text
    assert not any(word in written.content for word in ("clients", "password", "inside"))


def test_a_vision_models_lines_load_it(model, tmp_path, monkeypatch):
    out = run(model("qwen2_5_vl"), tmp_path, "--max_steps 1 --max_samples 3")
    found, ids = loaded_as_it_says(out / "final_ckpt", model("qwen2_5_vl"), monkeypatch)["model"], torch.arange(9)[None]
    torch.testing.assert_close(found(ids).logits, plain_model(model("qwen2_5_vl"), out / "final_ckpt")(ids).logits)


def test_a_warm_up_in_four_bits_loads_as_it_was_trained_and_claims_no_held_out_score(llama, tmp_path, monkeypatch):
    data = write_lines(tmp_path / "rows.jsonl", [{"question": f"q{number}", "answer": number} for number in range(3)])
    more = f"--mode sft --load_in_4bit --prompt_data {data} --eval_data {data} --eval_steps 1 --max_steps 1"
    out = run(llama, tmp_path / "run", more)
    export(out)
    row = lines(out / "evaluations/step1.jsonl")[0]
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # or it would multiply in bf16
    for name in ("final_ckpt", "merged"):
        model = loaded_as_it_says(out / name, llama, monkeypatch)["model"]
        assert plain_logprobs(model, row).tolist() == pytest.approx(row["logprobs"], abs=1e-4)
        text = (out / name / "README.md").read_text()
        assert "None were saved" in text and "--mode sft\n" in text and "--n_samples_per_prompt" not in text


def test_a_checkpoint_without_a_card_exports_with_one_and_a_users_readme_is_kept(out, tmp_path):
    out = shutil.copytree(out, tmp_path / "run", ignore=shutil.ignore_patterns("merged"))
    (out / "merged").mkdir()
    (out / "merged/README.md").write_text("mine")
    state = out / "global_step2_lora/resume.json"
    state.write_text(json.dumps({key: value for key, value in json.loads(state.read_text()).items() if key != "card"}))
    export(out, "--checkpoint", "2")
    assert (out / "merged/kept_README.md").read_text() == "mine"
    text = (out / "merged/README.md").read_text()
    (out / "merged/README.md").write_text(f"{text}My own notes.")
    export(out)
    assert any(file.read_text().endswith("My own notes.") for file in out.glob("merged/kept_*"))
    assert "Step 2 of" in text and "None were saved" in text and "private_place" not in text


def test_outside_its_run_a_relative_path_does_not_pass_for_a_hub_name(llama):
    opts = Options(pretrain=str(llama), prompt_data="acme_private/train", rewards=("acme_graders/score.py:f",))
    assert "acme" not in str(card.facts(describe(opts), opts, in_run=False))


def test_the_manuals_upload_is_private_and_leaves_out_the_optimizer(out):
    words = shlex.split(re.search(r"hf upload .*", (ROOT / "docs/sharing.md").read_text())[0])
    every = {file.name for file in (out / "final_ckpt").iterdir()}
    sent = set(filter_repo_objects(every, ignore_patterns=words[words.index("--exclude") + 1]))
    assert every - sent == {"resume.safetensors"} and "--private" in words
