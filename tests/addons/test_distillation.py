"""On-policy distillation from a teacher, against its formula over plain transformers and PEFT."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from formulas import assert_formula
from gpu_checks import tiny
from support import (
    ONE_GRADIENT,
    REWARD,
    flags,
    metrics,
    on_two_ranks,
    plain_distributions,
    plain_model,
    replies,
    run,
    write_lines,
)
from test_vision import picture_task, processor_output

import train_colocate
from lora_grpo.errors import RunError
from options import Options


def saved_adapter(model, folder, **config):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=6, lora_alpha=5, init_lora_weights=False, **config)
    peft.get_peft_model(plain_model(model), config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def cases(tmp_path_factory, model, llama):
    """name: (the policy, its flags, the teacher's folders)"""
    folder = tmp_path_factory.mktemp("teachers")
    tied = write_lines(folder / "tied.jsonl", [{"question": f"q{i}", "tied": True} for i in range(3)])
    larger = tiny.save(transformers.Qwen3Config(**tiny.TEXT | dict(vocab_size=320, hidden_size=96)), folder / "larger")
    adapter = saved_adapter(llama, folder / "adapter", target_modules=["q_proj", "down_proj"], use_rslora=True)
    of_experts = saved_adapter(
        model("gpt_oss"), folder / "experts", target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    return {
        "larger": (llama, f"--teacher {larger} --teacher_coef 0.3", [larger]),
        "plain": (llama, f"--teacher {model('lfm2')} --prompt_data {tied}", [model("lfm2")]),
        "adapter": (llama, f"--teacher {adapter} --target_modules q_proj v_proj", [llama, adapter]),
        "experts": (model("gpt_oss"), f"--teacher {of_experts}", [model("gpt_oss"), of_experts]),
    }


@pytest.mark.slow
def test_each_kind_of_teacher_gives_the_formulas_gradient_on_two_ranks(cases, tmp_path):
    small = f"{ONE_GRADIENT} --micro_train_batch_size 3"
    on_two_ranks(
        tmp_path, {name: flags(base, tmp_path / name, f"{small} {more}") for name, (base, more, _) in cases.items()}
    )
    for name, (base, _, teacher) in cases.items():
        assert_formula(base, tmp_path / name, plain_model(*teacher))


def test_a_teacher_sees_the_images_through_its_own_tower(model, tmp_path):
    teacher, student = tiny.build("qwen2_5_vl", tmp_path / "teacher", seed=1), model("qwen2_5_vl")
    out = run(student, tmp_path, f"{ONE_GRADIENT} --teacher {teacher} --prompt_data {picture_task(tmp_path)}")
    assert_formula(student, out, plain_model(teacher), processor_output(student, tmp_path))


def test_a_teacher_alone_needs_no_answers_and_one_reply_a_prompt(cases, llama, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [{"question": f"q{i}"} for i in range(3)])
    adapter = cases["adapter"][2][1]
    given = flags(llama, tmp_path, f"{ONE_GRADIENT} --prompt_data {data} --teacher {adapter} --n_samples_per_prompt 1")
    train_colocate.main(Options.parse([word for word in given if word not in ("--rewards", REWARD)]))
    assert_formula(llama, tmp_path, plain_model(llama, adapter))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_teachers_own_end_tokens_count_for_the_policys(llama, family, tmp_path):
    teacher, theirs = tiny.build(family, tmp_path / "teacher", seed=1), list(range(100, 140))
    transformers.GenerationConfig(eos_token_id=theirs).save_pretrained(teacher)
    out = run(llama, tmp_path / "run", f"{ONE_GRADIENT} --teacher {teacher}")
    kl, plain, ids = [], plain_model(teacher), set()
    for reply in replies(out, 1):
        ids |= set(reply["response_ids"])
        whole = plain_distributions(plain, reply, 0.7).detach()
        for token, logp, of_teacher in zip(reply["response_ids"], reply["logprobs"], whole, strict=True):
            counted = [token, *theirs] if token in tiny.STOP_IDS else tiny.STOP_IDS if token in theirs else [token]
            kl.append(logp - of_teacher[counted].exp().sum().log())
    assert ids & set(theirs) and ids & set(tiny.STOP_IDS)
    assert metrics(out)[-1]["actor/teacher_kl"] == pytest.approx(torch.stack(kl).mean().item(), abs=1e-4)


def test_a_teacher_with_another_tokenizer_is_refused(llama, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    file = json.loads((other / "tokenizer.json").read_text())
    vocab = file["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(RunError, match="another tokenizer.*differ in 2 tokens"):
        run(llama, tmp_path / "run", f"--teacher {other}")
