"""--mode chat, beside plain PEFT's `generate`."""

import io
import json
import re
import sys

import pytest
import torch
import transformers
from PIL import Image
from support import ROOT, flags, plain_model, replies, run, write_lines

import train_colocate
from lora_grpo.addons.chat import ChatSession
from options import Options


@pytest.fixture
def chat(monkeypatch, capsys):
    """Type into a chat. Gives what it prints after its help, and each answer's prompt and ids."""

    def talk(typed, *more):
        answered, reply = [], ChatSession._reply

        def recorded(self, prompt, seed):
            answered.append((prompt, reply(self, prompt, seed)))
            return answered[-1][1]

        with monkeypatch.context() as patch:
            patch.setattr(ChatSession, "_reply", recorded)
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode(errors="surrogateescape"))))
            train_colocate.main(Options.parse(["--mode", "chat", *map(str, more)]))
        return capsys.readouterr().out.partition("next message\n")[2], answered

    return talk


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    """A run whose data has the system prompt, whose engine lags, and whose reward is gone."""
    out = tmp_path_factory.mktemp("chat")
    data = write_lines(out / "rows.jsonl", [{"system": "Be terse.", "q": f"q{number}"} for number in range(9)])
    (out / "gone.py").write_text("def score(response, answer, row): return len(response)")
    more = f"--prompt_data {data} --prompt_template Q:{{q}} --rewards {out}/gone.py:score --sync_interval 2"
    run(llama, out / "run", f"{more} --actor_learning_rate 3e-2")
    (out / "gone.py").unlink()
    return out / "run"


def greedy(model, ids, reply):
    found = model.generate(input_ids=ids, do_sample=False, max_new_tokens=len(reply.ids))
    return found[0, ids.shape[1] :].tolist()


def test_the_checkpoint_and_the_base_answer_a_growing_conversation(chat, trained, llama):
    before = sorted(trained.rglob("*"))
    typed = '\ufeffone\r\n\n/base\n"""\ntwo\n lines\n"""\n/base\n/new\nthree\n'
    printed, answered = chat(typed, "--save_path", trained)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "final_ckpt")
    tuned, said = plain_model(llama, trained / "final_ckpt"), answered[0][1].text
    longer = [("user", "Q:one"), ("assistant", said), ("user", "two\n lines")]
    wanted = [(tuned, longer[:1]), (tuned, longer), (plain_model(llama), longer), (tuned, [("user", "Q:three")])]
    for (prompt, reply), (model, turns) in zip(answered, wanted, strict=True):
        messages = [{"role": role, "content": text} for role, text in [("system", "Be terse."), *turns]]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        assert prompt.ids == ids[0].tolist() and reply.ids == greedy(model, ids, reply)
    assert answered[1][1].ids != answered[2][1].ids
    assert re.findall(r"(?m)^(model|base)> ", printed) == ["model", "model", "base", "model"]
    assert sorted(trained.rglob("*")) == before


def test_a_checkpoint_is_chosen_and_sampled_and_bad_input_ends_nothing(chat, trained, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed = f"{'long ' * 99}\n/what\n/image x.png\n\udcff<end>\n/new\n/sample\n" + "hello\n/new\n" * 3
    printed, answered = chat(typed, "--checkpoint", trained / "global_step1_lora", "--prompt_max_len", 99)
    assert "--prompt_max_len is 99" in printed and "/base" in printed and "takes no pictures" in printed
    (prompt, reply), *sampled = answered
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    assert prompt.ids.count(tokenizer.convert_tokens_to_ids("<end>")) == 2  # the typed one stays text
    assert reply.ids == greedy(plain_model(llama, trained / "global_step1_lora"), torch.tensor([prompt.ids]), reply)
    assert len({tuple(reply.ids) for _, reply in sampled}) == 3 and not list(tmp_path.iterdir())


def test_a_run_needs_neither_its_agent_nor_its_rewards_nor_a_column_of_prompts(chat, llama, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"system": "Be terse.", "level": 1}])
    options = Options.parse(flags(llama, tmp_path, f"--prompt_data {data} --load_in_4bit")).saved()
    options |= {"agent": "gone.py:play", "reward_pretrain": "gone", "rewards": ["judge", "from Python: mine"]}
    (tmp_path / "options.json").write_text(json.dumps(options | {"judge_url": "http://127.0.0.1:0/v1"}))
    _, [(prompt, _)] = chat("hello\n", "--save_path", tmp_path)
    assert [message["content"] for message in prompt.messages] == ["Be terse.", "hello"]


def test_a_warm_up_on_trajectories_chats_under_the_template(chat, trained, llama, tmp_path):
    rows = [row | {"finished": True} for row in replies(trained, 1)]
    data = write_lines(tmp_path / "step.jsonl", rows)
    out = run(llama, tmp_path / "run", f"--mode sft --prompt_data {data} --max_steps 1")
    _, [(prompt, _)] = chat("hello\n", "--save_path", out)
    tokenizer, asked = transformers.AutoTokenizer.from_pretrained(llama), [{"role": "user", "content": "hello"}]
    assert prompt.ids == tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]


def test_tools_are_run_and_a_reply_cannot_command_the_terminal(chat, llama, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
    )
    call = json.dumps({"name": "add", "arguments": {"a": 40, "b": 2}})
    more = ["--pretrain", llama, "--dtype", "fp32", "--tools", f"{ROOT}/tests/games.py:add", "--max_turns", 2]
    more += ["--chat_template", tmp_path / "t.jinja", "--reply_prefix", f"\x1b[2J<tool_call>{call}</tool_call>"]
    printed, answered = chat("/sample\nAdd.\nAgain.\n", *more, "--generate_max_len", 400)
    assert "[tool] 42" in printed and "tool: 42<end>" in answered[1][0].text
    assert "\x1b" not in printed and r"\x1b[2J" in printed


def test_a_picture_stays_in_the_conversation(chat, model, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a b.png")
    typed = f"/image {tmp_path}/none.png\n/image {tmp_path}/a b.png\nWhat?\nSure?\n/new\nHi\n"
    printed, answered = chat(typed, "--pretrain", model("qwen2_5_vl"), "--dtype", "fp32", "--generate_max_len", 3)
    assert "no such file" in printed and [len(prompt.images) for prompt, _ in answered] == [1, 1, 0]
    assert answered[1][0].text.startswith(answered[0][0].text) and "<|image_pad|>" in answered[0][0].text
