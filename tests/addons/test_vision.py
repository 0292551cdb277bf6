"""Images, in each family, against the processor's whole output and plain PEFT."""

import io

import numpy as np
import pytest
import torch
import transformers
from gpu_checks import tiny
from PIL import Image
from support import ONE_GRADIENT, assert_plain_gradient, lines, plain_model, replies, run, write_lines

from lora import LoraError
from lora_grpo.addons.vision.images import Vision
from lora_grpo.data.chat import Chat
from lora_grpo.engines.builtin import sampler
from lora_grpo.errors import RunError
from lora_grpo.model import equivalence
from options import Options


def picture_task(folder):
    """Rows with two, no and one image, none of them square."""
    for number, shape in enumerate([(60, 150), (170, 90), (100, 64)]):
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (*shape, 3), "uint8")).save(
            folder / f"{number}.png"
        )
    rows = [("is <image> like <image>?", ["0.png", "1.png"]), ("no picture", []), ("no mark", ["2.png"])]
    return write_lines(folder / "pictures.jsonl", [{"problem": text, "images": images} for text, images in rows])


def processor_output(model, folder):
    processor, rows = transformers.AutoProcessor.from_pretrained(model), lines(folder / "pictures.jsonl")

    def output(reply):
        images = [Image.open(folder / name) for name in rows[reply["prompt_index"]]["images"]]
        return images and processor(
            text=[reply["prompt"]], images=[images], add_special_tokens=False, return_tensors="pt"
        )

    return output


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "qwen2_5_vl" else pytest.mark.slow) for name in tiny.VISION_FAMILIES],
)
def test_log_probs_and_gradient_equal_plain_peft(model, family, tmp_path, monkeypatch):
    real, token = sampler.tokens, tiny.SMOL_IMAGE if family == "smolvlm" else tiny.IMAGE

    def first_row_samples_an_image_token(logits, noise, temperature, top_p):
        tokens, logp = real(logits, noise, temperature, top_p)
        tokens[0], logp[0] = token, (logits[0] / temperature).log_softmax(-1)[token]
        return tokens, logp

    monkeypatch.setattr(sampler, "tokens", first_row_samples_an_image_token)
    out = run(model(family), tmp_path, f"{ONE_GRADIENT} --prompt_data {picture_task(tmp_path)}")
    assert_plain_gradient(model(family), out, processor_output(model(family), tmp_path))
    assert any(token in reply["response_ids"][:-1] for reply in replies(out, 1))
    assert any(reply["prompt"].count("user: is <") and " like <" in reply["prompt"] for reply in replies(out, 1))


def test_the_tower_runs_once_an_image_however_many_passes(model, tmp_path):
    calls = []

    def count(module, inputs):
        calls.append(type(module).__name__ == "Qwen2_5_VisionTransformerPretrainedModel")

    more = (
        f"--prompt_data {picture_task(tmp_path)} --max_steps 1 --micro_train_batch_size 1 --max_epochs 2 --use_kl_loss"
    )
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        run(model("qwen2_5_vl"), tmp_path, more)
    assert sum(calls) == 1 + 2  # the probe's prompt, then the two prompts with images


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
@pytest.mark.parametrize("cap", [None, 4096, 9000, 30000])
def test_token_counts_from_headers_are_the_processors_and_obey_the_cap(model, family, cap):
    images = Vision(transformers.AutoProcessor.from_pretrained(model(family)), cap)
    text = Chat(images.processor.tokenizer, images, Options()).render([{"role": "user", "content": "look"}], images=1)
    for size in [(30, 40), (333, 97), (95, 95), (400, 600)]:
        Image.new("RGB", size, "red").save(file := io.BytesIO(), "JPEG")
        inputs = images.inputs(text, [file.getvalue()])
        bare = images.processor.tokenizer.encode(text, add_special_tokens=False)
        assert len(bare) + images.extra_tokens([file.getvalue()]) == inputs["input_ids"].shape[1]
        assert inputs["pixel_values"].numel() / (3 if family == "smolvlm" else 6) <= (cap or np.inf)


def test_transparent_grey_and_palette_images_become_rgb_on_white(model):
    images = Vision(transformers.AutoProcessor.from_pretrained(model("qwen2_5_vl")))
    palette = Image.new("P", (8, 8))
    palette.putpalette([10, 20, 30])
    cases = [(Image.new("RGBA", (8, 8)), (255, 255, 255)), (Image.new("LA", (8, 8)), (255, 255, 255))]
    cases += [
        (Image.new("L", (8, 8), 9), (9, 9, 9)),
        (palette, (10, 20, 30)),
        (Image.new("I;16", (8, 8), 2560), (10, 10, 10)),
    ]
    for image, colour in cases:
        image.save(file := io.BytesIO(), "PNG")
        assert images.open(file.getvalue()).getpixel((0, 0)) == colour


@pytest.mark.slow
def test_prompts_over_a_limit_are_dropped_and_counted(model, tmp_path, capsys):
    data = picture_task(tmp_path)
    Image.new("RGB", (900, 900)).save(tmp_path / "2.png")
    out = run(model("qwen2_5_vl"), tmp_path, f"--prompt_data {data} --prompt_max_len 200 --limit_mm_image_per_prompt 1")
    assert "dropped 1 over --prompt_max_len 200; dropped 1 over --limit_mm" in capsys.readouterr().out
    assert {reply["prompt_index"] for reply in replies(out, 1)} == {1}


def test_what_cannot_work_is_refused(model, llama, tmp_path):
    data = f"--prompt_data {picture_task(tmp_path)}"
    with pytest.raises(LoraError, match="qkv names a layer that cannot be adapted.*language_model.layers"):
        run(model("qwen2_5_vl"), tmp_path, f"{data} --target_modules qkv")
    with pytest.raises(RunError, match="line 1: this row has an image"):
        run(llama, tmp_path, data)
    (tmp_path / "2.png").unlink()
    with pytest.raises(RunError, match="line 3: cannot read an image.*2.png"):
        run(model("qwen2_5_vl"), tmp_path, data)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_the_exported_model_gives_the_adapters_logits(model, family, tmp_path):
    out = run(model(family), tmp_path, f"--prompt_data {picture_task(tmp_path)} --max_steps 2")
    run(model(family), tmp_path, "--mode export")
    inputs = processor_output(out / "merged", tmp_path)(next(r for r in replies(out, 1) if r["prompt_index"] == 0))
    wanted = plain_model(model(family), out / "final_ckpt")(**inputs).logits
    torch.testing.assert_close(plain_model(out / "merged")(**inputs).logits, wanted, rtol=1e-4, atol=1e-4)
    assert (plain_model(model(family))(**inputs).logits - wanted).abs().max() > 0.01


@pytest.mark.slow
def test_a_vision_model_that_shares_no_prefix_trains_on_text_and_refuses_images(model, tmp_path, monkeypatch):
    monkeypatch.setattr(equivalence, "_TOLERANCE", -1)
    assert_plain_gradient(model("qwen3_5"), run(model("qwen3_5"), tmp_path / "text", ONE_GRADIENT))
    with pytest.raises(RunError, match="line 1 has an image, but .* is on the plain path"):
        run(model("qwen3_5"), tmp_path / "images", f"--prompt_data {picture_task(tmp_path)}")
