"""The supervised warm-up: which tokens it learns, its gradient, and the way from it to RL and back."""

import json
from itertools import groupby
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from support import (
    ONE_GRADIENT,
    adapter,
    assert_close,
    at_start,
    lines,
    metrics,
    plain_logprobs,
    plain_model,
    replies,
    run,
    stored,
    write_lines,
)
from test_turns import ADD, XML, play, tokenizer_of  # noqa: F401
from test_vision import picture_task

import prompts
import train_colocate
from lora_grpo.addons.sft.examples import SftExamples
from lora_grpo.engines.builtin.engine import BuiltinEngine
from lora_grpo.errors import RunError
from options import Options


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


CALL = said("", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}])
THINKS = [user("Q. Begin."), said("<think>\nHm\n</think>\n\none"), user("Go on."), said("end")]
CHATS = [
    {"messages": [user("first"), said("a"), user("and then?"), said("a longer one")]},
    {"messages": [user("second"), said("b")]},
    {"messages": [user("third"), said("c"), said("once more")]},
]


def groups_of(family, rows, **flags):
    tokenizer, stop_ids = tokenizer_of(family)
    base = SimpleNamespace(tokenizer=tokenizer, images=None, stop_ids=stop_ids, image_token=None)
    opts, task = prompts.load(Options(mode="sft", prompt_data=rows, eval_steps=0, **flags), base)
    examples = SftExamples(base, opts)
    return tokenizer, [examples.group(task.train, index) for index in task.train.indices]


def learned(family, rows, **flags):
    """The text of each learned turn."""
    tokenizer, groups = groups_of(family, rows, **flags)
    sequences = [reply for group in groups for _, reply in group.sequences()]
    runs = [groupby(zip(one.ids, one.mask, strict=True), key=lambda pair: pair[1]) for one in sequences]
    return [tokenizer.decode([token for token, _ in turn]) for one in runs for is_learned, turn in one if is_learned]


@pytest.mark.parametrize(
    ("family", "turns"),
    [
        ("qwen3", ["<think>\nHm\n</think>\n\none<|im_end|>", "<think>\n\n</think>\n\nend<|im_end|>"]),
        ("qwen3_5_think", ["Hm\n</think>\n\none<|im_end|>", "\n</think>\n\nend<|im_end|>"]),
        ("olmo3_think", ["\nHm\n</think>\n\none<|im_end|>", "\n</think>\n\nend<|im_end|>"]),
        ("glm4moe", ["\n<think>Hm</think>\none<|user|>", "\n<think></think>\nend<|user|>"]),
        ("gemma3", ["<think>\nHm\n</think>\n\none<end_of_turn>", "end<end_of_turn>"]),
    ],
)
def test_a_chat_has_the_tokens_of_the_episode_that_wrote_it(play, family, turns):  # noqa: F811
    (group,), episode = groups_of(family, [{"messages": THINKS}])[1], play(family, turns, tools="", game=True)
    assert learned(family, [{"messages": THINKS}]) == turns
    assert (group.prompt.ids, group.replies[0].ids) == (episode.prompt.ids, episode.ids)
    assert group.replies[0].mask == episode.mask


@pytest.mark.parametrize(
    ("family", "turns"),
    [
        ("qwen2_5", [f"{ADD}<|im_end|>", "5<|im_end|>"]),
        ("qwen3_5_nothink", [f"{XML}<|im_end|>", "5<|im_end|>"]),
        ("gemma4", ["<|tool_call>call:add{a:2,b:3}<tool_call|><|tool_response>", "5<turn|>"]),
        (
            "gptoss",
            [
                ' to=functions.add<|channel|>commentary json<|message|>{"a": 2, "b": 3}<|call|>',
                "<|channel|>final<|message|>5<|return|>",
            ],
        ),
    ],
)
def test_a_call_is_learned_and_its_result_is_not(play, family, turns):  # noqa: F811
    episode = play(family, turns, tools="add")
    chat = [user("Q. "), CALL, {"role": "tool", "content": "5"}, said("5")]
    (group,) = groups_of(family, [{"messages": chat, "tools": episode.prompt.tools}])[1]
    assert (group.prompt.ids, group.replies[0].ids) == (episode.prompt.ids, episode.ids)
    assert group.replies[0].mask == episode.mask


@pytest.mark.parametrize(
    ("row", "flags", "turns"),
    [
        ({"question": "q", "answer": "4", "solution": "2+2=4"}, {}, ["2+2=4"]),
        ({"question": "q", "answer": 0, "solution": "2-2=0"}, {"response_key": "answer"}, ["0"]),
        ({"instruction": "q", "input": "", "output": "o"}, {}, ["o"]),
        ({"prompt": [user("q"), said("shot"), user("r")], "completion": [said("c")]}, {}, ["c"]),
        ({"prompt": "q", "answer": "4", "messages": [user("q"), said("m")]}, {}, ["m"]),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "g"}]}, {}, ["g"]),
        ({"messages": [said("hello"), user("q"), said("a"), user("thanks")]}, {}, ["a"]),
        ({"messages": [user("q"), said("bad", weight=0), user("no"), said("good", weight=1)]}, {}, ["good"]),
        ({"question": "q", "choices": ["x", "y", "z"], "answer": 0}, {}, ["A"]),
        ({"question": "q", "answer": "So: 4"}, {"reply_prefix": "So:"}, [" 4"]),
        ({"prompt": "The sky is", "completion": " blue"}, {"chat_template": "none"}, [" blue"]),
    ],
)
def test_the_reply_is_found_in_the_usual_shapes(row, flags, turns):
    assert learned("qwen2_5", [row], **flags) == [f"{turn}<|im_end|>" for turn in turns]


@pytest.mark.parametrize(
    ("family", "reply", "flags", "turn"),
    [
        ("glm5", "4", {}, "</think>4<|user|>"),
        ("deepseek_r1_distill", "<think>\nHm</think>4", {}, "Hm</think>4<｜end▁of▁sentence｜>"),
        ("qwen2_5", "<go>x</go>", {"stop": ("</go>",)}, "<go>x</go>"),
    ],
)
def test_a_turn_goes_on_from_the_prompt_and_ends_where_sampling_would(family, reply, flags, turn, monkeypatch):
    ends = {"glm5": ("<|user|>", ""), "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", "")}
    monkeypatch.setattr("test_turns.TOKENS", ends)
    assert learned(family, [{"question": "q", "response": reply}], **flags) == [turn]


# Chats as other trainers store them

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "Look up by port.", "parameters": PORT}
BREST = '{"name": "tide", "arguments": {"port": "Brest"}}'
HERMES = f"<tool_call>\n{BREST}\n</tool_call>"


def shared(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def roles(*turns):
    return [{"role": role, "content": text} for role, text in turns]


def whole_text(family, row, **flags):
    tokenizer, (group,) = groups_of(family, [row], **flags)
    return tokenizer.decode(group.prompt.ids + group.replies[0].ids)


@pytest.mark.parametrize(
    "turn",
    [
        *(said("No.", **{name: "7 x 13"}) for name in ("reasoning_content", "reasoning", "thinking")),
        said([{"type": "thinking", "thinking": "7 x 13"}, {"type": "text", "text": "No."}]),
        said([{"type": "reasoning", "value": "7 x 13"}, {"type": "text", "value": "No."}]),
        said("<think>\n7 x 13\n</think>\n\nNo."),
    ],
)
@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("qwen3", "<think>\n7 x 13\n</think>\n\nNo.<|im_end|>"),
        ("qwen2_5", "<think>\n7 x 13\n</think>\n\nNo.<|im_end|>"),
        ("olmo3_think", "7 x 13\n</think>\n\nNo.<|im_end|>"),
        ("gemma4", "<|channel>thought\n7 x 13\n<channel|>No.<turn|>"),
        ("mistral_medium_3_5", "[THINK]7 x 13[/THINK]No.</s>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>7 x 13<|end|><|start|>assistant<|channel|>final<|message|>No.<|return|>",
        ),
    ],
)
def test_thinking_is_learned_under_any_name_in_the_familys_markup(turn, family, wanted):
    assert [text.lstrip() for text in learned(family, [{"messages": [user("Is 91 prime?"), turn]}])] == [wanted]


def test_a_thought_is_refused_where_the_prompt_turns_thinking_off():
    with pytest.raises(RunError, match="turn thinking off"):
        learned("qwen3_5_nothink", [{"messages": [user("q"), said("a", reasoning="Hm")]}])


@pytest.mark.parametrize(
    "mark", ["weight", "loss", "train", "training", "trainable", "loss_weight", "loss_mask", "step_loss_mask"]
)
def test_a_turn_or_a_row_that_is_marked_is_not_learned(mark, capsys):
    def chat(no, yes):
        return [user("7 x 8?") | {mark: no}, said("54", **{mark: no}), user("No."), said("56", **{mark: yes})]

    rows = [{"messages": chat(False, True)}, {"messages": chat(0, 1.0)}, {"messages": chat("false", None)}]
    rows += [{"messages": chat(0, 0)}, {"messages": chat(1, 1), mark: 0}]
    assert learned("qwen2_5", rows) == ["56<|im_end|>"] * 3
    printed = capsys.readouterr().out
    assert "dropped 1 whose every reply is marked" in printed and f"dropped 1 whose {mark} says" in printed


def test_ktos_bad_examples_are_left_out_and_counted(capsys):
    def rows(name, reply, no=False, yes=True):
        return [{"prompt": "7 x 8?", reply: "54", name: no}, {"prompt": "6 x 8?", reply: "48", name: yes}]

    for data in (rows("label", "completion"), rows("label", "completion", 0, 1), rows("kto_tag", "output", "false")):
        assert learned("qwen2_5", data) == ["48<|im_end|>"]
        assert "dropped 1 whose" in capsys.readouterr().out
    assert len(learned("qwen2_5", rows("label", "response", 0, 1))) == 2  # a class
    assert len(learned("qwen2_5", rows("label", "response"), label_key="label")) == 2


LOOKS = ("gpt", "Let me look.")
PEOPLE = '[{"name": "Ann", "role": "cook"}]'
SHOT = [user("One?"), said("example"), user("Again.")]


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        (
            {
                "conversations": shared(
                    ("human", "q"), LOOKS, ("function_call", BREST), ("observation", "4"), ("gpt", "4.")
                )
            },
            [f"Let me look.\n{HERMES}", "4."],
        ),
        (
            {
                "messages": roles(
                    ("user", "q"), *[("tool_call", BREST)] * 2, *[("tool_response", "4")] * 2, ("gpt", "4.")
                )
            },
            [f"{HERMES}\n{HERMES}", "4."],
        ),
        ({"messages": [user("q"), said([{"type": "tool_call", "value": BREST}])]}, [HERMES]),
        (
            {"messages": [user([{"type": "text", "value": "q"}]), said([{"type": "text", "value": "Hello."}])]},
            ["Hello."],
        ),
        ({"messages": [user("q"), said(None, refusal="No.", id="7", finish_reason="stop", toxic=False)]}, ["No."]),
        ({"conversation": [{"human": "q", "assistant": "a"}, {"human": "r", "assistant": "b"}]}, ["a", "b"]),
        (
            {"instruction": "Its capital?", "output": "Lima.", "history": [["Cusco?", "In Peru."]]},
            ["In Peru.", "Lima."],
        ),
        ({"question": "q", "response": "r", "history": "A cough."}, ["r"]),
        ({"instruction": "List them.", "output": "[]"}, ["[]"]),
        ({"instruction": "List them.", "output": PEOPLE}, [PEOPLE]),
        ({"instruction": PEOPLE, "output": [{"from": "A", "value": 3}]}, ['[{"from": "A", "value": 3}]']),
        ({"prompt": "q", "completion": [user("q"), said("c")]}, ["c"]),
        ({"conversations": shared(("human", "q")), "response": {"from": "gpt", "value": "c"}}, ["c"]),
    ],
)
def test_a_peers_layout_is_learned_as_it_was_meant(row, turns):
    assert learned("qwen2_5", [row]) == [f"{turn}<|im_end|>" for turn in turns]


def test_what_a_layout_shows_the_model_stands_there_once():
    def plain(chat, tools=None):
        return tokenizer_of("qwen2_5")[0].apply_chat_template(chat, tools, tokenize=False).rstrip()

    older = {"messages": [user("q"), said(None, function_call=json.loads(BREST))], "functions": [TIDE]}
    assert whole_text("qwen2_5", older) == plain([user("q"), said(HERMES)], [{"type": "function", "function": TIDE}])
    earlier = {"instruction": "r", "output": "b", "history": [["q", "a"]], "system": "S"}
    assert whole_text("qwen2_5", earlier) == plain(
        [*roles(("system", "S")), user("q"), said("a"), user("r"), said("b")]
    )

    wrapped = "<tool_response>\n4\n</tool_response>\n<tool_response>\n5\n</tool_response>"
    hermes = {"conversations": shared(("human", "q"), ("gpt", HERMES), ("tool", wrapped), ("gpt", "4."))}
    results = roles(("tool", "4"), ("tool", "5"))
    assert whole_text("qwen2_5", hermes) == plain([user("q"), said(HERMES), *results, said("4.")])
    assert wrapped in whole_text("smollm2", hermes)  # whose template writes no tags


def test_a_model_that_calls_one_tool_a_turn_learns_several_calls_in_turn():
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in "gf"]
    row = {"messages": [user("q"), said("", tool_calls=calls), *results, said("4.")]}
    wanted = [f'{{"name": "{name}", "parameters": {{}}}}<|eot_id|>' for name in "fg"]
    assert learned("llama3_1", [row]) == [*wanted, "4.<|eot_id|>"]
    assert whole_text("llama3_1", row).index("of f") < whole_text("llama3_1", row).index("of g")
    with pytest.raises(RunError, match=r"row 1: .* no place for words beside a call \(message 2\)"):
        learned("llama3_1", [{"conversations": shared(("human", "q"), LOOKS, ("function_call", BREST))}])


@pytest.mark.parametrize("column", ["completion", "response"])
def test_one_prefilled_row_is_a_bad_row_and_changes_no_other(column):
    rows = [{"prompt": chat, column: [said("real")]} for chat in (SHOT, SHOT, [user("Go on."), said("The sky")])]
    with pytest.raises(RunError, match=f"row 3: its prompt ends in a turn of the assistant, which {column}"):
        learned("qwen2_5", rows)
    assert learned("qwen2_5", rows, skip_bad_rows=True) == ["real<|im_end|>"] * 2


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [user("q"), said("a", train_detail=[{"begin_offset": 0}])]}, "unknown field train_detail"),
        ({"messages": [user("q"), said("a", keep=False)]}, "unknown field keep"),
        ({"messages": [user("q") | {"tools": [TIDE]}, said("a")]}, "unknown field tools"),
        ({"messages": [user("q"), said("a", loss_weight=0.5)]}, "loss_weight is 0.5"),
        ({"messages": [user("q"), said([{"text": "a", "train": False}, {"text": "b"}])]}, "only some parts"),
        ({"messages": [user("q"), said("a"), {"role": "tool_call", "content": BREST, "loss": False}]}, "only a part"),
        ({"question": "q", "response": "a", "loss_mask": [0, 1]}, r"loss_mask is \[0, 1\]"),
        ({"question": "q", "response": "a", "videos": ["v.mp4"]}, "column videos"),
        ({"question": "q", "response": "a", "reasoning": "Hm"}, "column reasoning .*--response_key"),
        ({"question": "q", "response": "a", "chat_template_kwargs": {"x": 1}}, "--chat_template_kwargs '{\"x\": 1}'"),
    ],
)
def test_a_field_that_is_not_honoured_is_a_stop_that_names_it(row, named):
    with pytest.raises(RunError, match=named):
        learned("qwen2_5", [row])


def test_a_reply_that_spells_the_end_token_stays_text():
    tokenizer, (group,) = groups_of("qwen2_5", [{"question": "q", "response": "a<|im_end|>b"}])
    assert tokenizer.decode(group.replies[0].ids) == "a<|im_end|>b<|im_end|>"
    assert group.replies[0].ids.count(tokenizer.eos_token_id) == 1


def test_bad_rows_are_named_and_long_ones_dropped(capsys):
    rows = [{"question": "q", "response": text} for text in ("ok", " ", "x" * 300, "y" * 10**6, "z" * 30)]
    with pytest.raises(RunError, match="row 2: a reply to learn is empty in response"):
        learned("qwen2_5", rows)
    with pytest.raises(RunError, match="missing .--response_key .* question, text"):
        learned("qwen2_5", [{"question": "q", "text": "t"}])
    with pytest.raises(RunError, match="turn thinking off"):
        learned("qwen3_5_nothink", [{"messages": THINKS}])
    kept = learned("qwen2_5", rows, skip_bad_rows=True, prompt_max_len=250, generate_max_len=20)
    assert kept == ["ok<|im_end|>", "z" * 30 + "<|im_end|>"]
    printed = capsys.readouterr().out
    assert "dropped 2 over the 270 tokens" in printed and "1 worked replies are longer" in printed


def assert_plain_nll(model, out, pixels=lambda reply: None):
    """A ONE_GRADIENT run has the loss and the gradient of plain PEFT."""
    policy, rows = plain_model(model, out / "final_ckpt"), replies(out, 1)
    weights = at_start(policy, out)
    logp = torch.cat([plain_logprobs(policy, row, 1, pixels(row))[torch.tensor(row["mask"]).bool()] for row in rows])
    (-logp.mean()).backward()
    assert metrics(out)[-1]["actor/nll"] == pytest.approx(-logp.mean().item(), rel=1e-5)
    assert_close({n: 10 * t for n, t in stored(out, "exp_avg").items()}, {n: w.grad for n, w in weights.items()})


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_loss_and_gradient_equal_plain_peft_whatever_the_flags_of_rl(model, family, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(BuiltinEngine, "load_weights")
    more = "--train_batch_size 2 --use_gspo --use_kl_loss --max_epochs 2 --micro_train_tokens 70 --engine_type sglang"
    more += " --eval_steps 1 --sync_interval 2"
    data = write_lines(tmp_path / "chats.jsonl", CHATS)
    out = run(
        model(family),
        tmp_path / "run",
        f"{ONE_GRADIENT} --mode sft --prompt_data {data} {more if family == 'llama' else ''}",
    )
    assert_plain_nll(model(family), out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model(family))
    texts = {tokenizer.decode(row["prompt_ids"] + row["response_ids"]) for row in replies(out, 1)}
    assert tokenizer.apply_chat_template(CHATS[0]["messages"], tokenize=False) in texts and len(texts) == 4
    assert not stored(out, "engine")
    assert "sync/logprob_gap" not in metrics(out)[-1] and "no effect without --mode train" in capsys.readouterr().out


def test_images_in_any_turn_give_plain_pefts_gradient(model, tmp_path):
    picture_task(tmp_path)
    chat = [user("<image>this?"), said("a"), user("and <image>?"), said("b"), user("sure?"), said("yes")]
    data = write_lines(tmp_path / "chats.jsonl", [{"messages": chat, "images": ["0.png", "1.png"]}])
    out = run(model("qwen2_5_vl"), tmp_path / "run", f"{ONE_GRADIENT} --mode sft --prompt_data {data}")
    processor = transformers.AutoProcessor.from_pretrained(model("qwen2_5_vl"))

    def pixels(row):
        files = [str(tmp_path / f"{number}.png") for number in range(row["prompt"].count("<|image_pad|>"))]
        return processor(text=[row["prompt"]], images=[files], add_special_tokens=False, return_tensors="pt")

    assert [sum(row["mask"]) for row in replies(out, 1)] == [2, 6]
    assert_plain_nll(model("qwen2_5_vl"), out, pixels)


def test_a_resume_needs_no_flags_and_evaluation_follows_the_weights(llama, tmp_path):
    more = "--mode sft --eval_steps 2 --max_eval_samples 3 --lora_dropout 0.1 --enable_engine_sleep --save_best"
    whole, half = run(llama, tmp_path / "whole", more), run(llama, tmp_path / "half", f"{more} --max_steps 1")
    outcome = train_colocate.train(Options.given(save_path=half, load_checkpoint=True, max_steps=3))
    assert_close(adapter(half), adapter(whole), relative=0)
    assert outcome.scores and all(metrics(whole)[-1][tag] == value for tag, value in outcome.scores.items())
    row = lines(whole / "evaluations/step3.jsonl")[0]
    with torch.no_grad():
        expected = plain_logprobs(plain_model(llama, whole / "final_ckpt"), row)
    assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    train_colocate.main(Options.given(mode="bench", save_path=whole, bench_latest=True))
    assert any(tag.startswith("bench/") for tag in metrics(whole)[-1])


def test_chats_without_short_answers_are_evaluated_by_their_loss(llama, tmp_path):
    rows = [{"question": f"q{number}", "response": "It is a fine day."} for number in range(4)]
    flags = dict(pretrain=llama, prompt_data=rows, eval_holdout=1, lora_rank=2, generate_max_len=4, save_path=tmp_path)
    scores = train_colocate.train(Options.given(mode="sft", dtype="fp32", save_best=True, **flags)).scores
    (row,) = lines(tmp_path / "evaluations/step1.jsonl")
    row["response_ids"] = transformers.AutoTokenizer.from_pretrained(llama).encode("It is a fine day.<end>")[1:]
    nll = -plain_logprobs(plain_model(llama, tmp_path / "best_ckpt"), row).mean().item()
    assert (
        scores["eval/data/nll/mean@1"] == pytest.approx(nll, abs=1e-5)
        and nll < metrics(tmp_path)[0]["eval/data/nll/mean@1"]
    )
    assert not any("accuracy" in tag for tag in scores)


def test_bench_asks_for_answers_only_where_it_scores(llama, tmp_path):
    data = write_lines(tmp_path / "prose.jsonl", [{"question": "q", "response": "It is a fine day."}])
    flags = dict(pretrain=llama, prompt_data=data, eval_data="arithmetic", max_eval_samples=2, generate_max_len=2)
    train_colocate.main(Options.given(mode="bench", dtype="fp32", save_path=tmp_path, **flags))
    assert "bench/arithmetic/accuracy/mean@1" in metrics(tmp_path)[0]


def test_a_runs_best_replies_are_learned_with_the_tokens_that_were_sampled(llama, tmp_path):
    first = run(llama, tmp_path / "rl", "--max_steps 2")
    sampled = replies(first, 1) + replies(first, 2)
    scores = [[1, 0, 0.6, 1], [0.1, 0, 0, 0], [None, 0.7, 0.9, 0], [1, 1, 1, 1], [0, 0, 0, 0], [1, 0.8, 0, 0]]
    for row, reward in zip(sampled, sum(scores, []), strict=True):
        row |= {"reward": reward, "finished": True}
    sampled[20]["finished"] = False
    sampled[13] |= {name: sampled[12][name] for name in ("response_ids", "mask")}
    for step in (1, 2):
        write_lines(first / f"trajectories/step{step}.jsonl", sampled[12 * step - 12 : 12 * step])

    def tokens(rows):
        return sorted((row["prompt_ids"], row["response_ids"], row["mask"]) for row in rows)

    more = f"{ONE_GRADIENT} --mode sft --rollout_batch_size 99 --prompt_data {first}/trajectories"
    out = run(llama, tmp_path / "sft", more)
    assert tokens(replies(out, 1)) == tokens(sampled[place] for place in (0, 3, 10, 12, 14, 15, 21))
    assert_plain_nll(llama, out)
    with pytest.raises(RunError, match="no episode can start"):
        groups_of("qwen2_5", str(first), eval_holdout=1, agent="mine.py:play")
    with pytest.raises(RunError, match="another tokenizer"):
        groups_of("qwen2_5", str(write_lines(tmp_path / "other.jsonl", [sampled[0] | {"prompt": "another text"}])))
    with pytest.raises(RunError, match="none of the 4 replies"):
        groups_of("qwen2_5", str(write_lines(tmp_path / "tied.jsonl", sampled[16:20])))


@pytest.mark.parametrize(
    "config",
    [
        {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj", "query_key_value"]},
        {"r": 2, "lora_alpha": 4, "target_modules": r".*\.1\.mlp\..*_proj", "use_rslora": True},
        {"r": 5, "target_modules": ["up_proj"], "layers_to_transform": 0},
    ],
)
def test_another_trainers_adapter_brings_its_rank_alpha_and_targets(llama, tmp_path, config):
    theirs = peft.get_peft_model(plain_model(llama), peft.LoraConfig(init_lora_weights=False, **config)).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    flags = dict(pretrain=llama, pretrained_lora_path=tmp_path / "theirs", eval_steps=0, save_path=tmp_path / "run")
    train_colocate.train(Options.given(mode="sft", dtype="fp32", max_steps=1, actor_learning_rate=0, **flags))
    assert_close(adapter(tmp_path / "run"), adapter(tmp_path, "theirs"), relative=1e-6)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(plain_model(llama, tmp_path / "run/final_ckpt")(ids).logits, theirs(ids).logits)

    assert Options.given(lora_alpha=1.5, **flags).lora_alpha == 1.5
    (tmp_path / "theirs").rename(tmp_path / "gone")
    assert Options.given(load_checkpoint=True, **flags).lora_rank == config["r"]


def test_a_spreadsheets_column_of_replies_is_found_and_a_decimal_comma_is_learned_as_it_stands(tmp_path):
    (tmp_path / "d.csv").write_text("Halves; of numbers\ntask;reply;answer\nHalf of 5?;2,5;2,5\n")
    assert learned("qwen2_5", str(tmp_path / "d.csv"), input_key="task") == ["2,5<|im_end|>"]
