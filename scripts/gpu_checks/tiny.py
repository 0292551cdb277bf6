"""Tiny random models of each family, with a byte tokenizer, so that no test or check needs a download."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as T

SPECIAL = ["<bos>", "<end>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<image>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
BOS, END, START, STOP, IMAGE, VIDEO, SMOL_IMAGE = range(256, 263)
STOP_IDS = [END, *range(200, 224)]  # so many that random replies end at all sorts of lengths
TEXT: dict[str, Any] = dict(
    vocab_size=272,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=4096,
    initializer_range=0.1,
    bos_token_id=BOS,
    eos_token_id=END,
    pad_token_id=END,
)


def _tokenizer(image: str, **named_tokens: str) -> Any:
    vocab = {char: number for number, char in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer = T.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=named_tokens,
    )
    tokenizer.chat_template = (
        "<bos>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for c in m.content %}{% if c.type == 'image' %}" + image + "{% else %}{{ c.text }}{% endif %}{% endfor %}"
        "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return tokenizer


# Windows are shorter than any prompt, and end inside a reply.
_WINDOWED: dict[str, Any] = dict(head_dim=16, sliding_window=8, layer_types=["sliding_attention", "full_attention"])
_EXPERTS: dict[str, Any] = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_GEMMA4: dict[str, Any] = dict(
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    num_kv_shared_layers=2,
    attention_k_eq_v=True,
    global_head_dim=32,
    num_global_key_value_heads=1,
    vocab_size_per_layer_input=TEXT["vocab_size"],
    hidden_size_per_layer_input=8,
    final_logit_softcapping=2.0,
    use_bidirectional_attention="vision",
)
_TEXT_CONFIGS: dict[str, Callable[[], Any]] = {
    "llama": lambda: T.LlamaConfig(**TEXT, tie_word_embeddings=True),
    "qwen2": lambda: T.Qwen2Config(**TEXT, tie_word_embeddings=False),
    "qwen3": lambda: T.Qwen3Config(**TEXT, head_dim=32),
    "mistral": lambda: T.MistralConfig(**TEXT, sliding_window=None),
    "sliding": lambda: T.MistralConfig(**TEXT, sliding_window=8),
    "gemma2": lambda: T.Gemma2Config(**TEXT, **_WINDOWED, attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "gemma3_text": lambda: T.Gemma3TextConfig(**TEXT, **_WINDOWED),
    "qwen3_moe": lambda: T.Qwen3MoeConfig(**TEXT, **_EXPERTS, head_dim=16, norm_topk_prob=True),
    "qwen2_moe": lambda: T.Qwen2MoeConfig(**TEXT, **_EXPERTS, shared_expert_intermediate_size=48),
    "gpt_oss": lambda: T.GptOssConfig(**TEXT, **_WINDOWED, num_local_experts=4, num_experts_per_tok=2),
    "granite": lambda: T.GraniteConfig(**TEXT, logits_scaling=0.5, embedding_multiplier=2.0, attention_multiplier=0.3),
    "lfm2": lambda: T.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"]),  # it takes the plain path
}
TEXT_FAMILIES = tuple(_TEXT_CONFIGS)
VISION_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "smolvlm", "gemma3", "gemma4")
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def _qwen_vl(family: str) -> tuple[Any, Any]:
    tokenizer = _tokenizer(_QWEN_IMAGE)
    rope: dict[str, Any] = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
    ids = dict(image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=STOP)
    text = TEXT | dict(rope_parameters=rope)
    vision: dict[str, Any] = dict(depth=2, num_heads=2, initializer_range=0.1)
    pixels, video = T.Qwen2VLImageProcessor(), T.Qwen2VLVideoProcessor()
    if family == "qwen2_vl":
        vision |= dict(embed_dim=32, hidden_size=64)
        processor = T.Qwen2VLProcessor
    elif family == "qwen2_5_vl":
        vision |= dict(hidden_size=32, intermediate_size=64, out_hidden_size=64, fullatt_block_indexes=[1])
        processor = T.Qwen2_5_VLProcessor
    else:
        text |= dict(head_dim=16, rope_parameters=rope | dict(mrope_interleaved=True))
        vision |= dict(hidden_size=32, intermediate_size=64, out_hidden_size=64, num_position_embeddings=64)
        processor = T.Qwen3VLProcessor
        pixels, video = T.Qwen2VLImageProcessor(patch_size=16), T.Qwen3VLVideoProcessor()
    if family == "qwen3_vl":
        vision |= dict(deepstack_visual_indexes=[0, 1])
    if family.startswith("qwen3_5"):
        text |= dict(head_dim=32, layer_types=["linear_attention", "full_attention"], full_attention_interval=2)
        text |= dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=16)
        text["rope_parameters"]["partial_rotary_factor"] = 0.5
    if family == "qwen3_5_moe":
        text |= _EXPERTS | dict(shared_expert_intermediate_size=48)
    config = T.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    parts = dict(image_processor=pixels, tokenizer=tokenizer, video_processor=video)
    return config, processor(**parts, chat_template=tokenizer.chat_template)


_TOWER: dict[str, Any] = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)


def _smolvlm() -> tuple[Any, Any]:
    tokenizer = _tokenizer("<image>")
    vision = _TOWER | dict(image_size=64, patch_size=16, initializer_range=0.1)
    text = TEXT | dict(model_type="llama")
    config = T.Idefics3Config(text_config=text, vision_config=vision, image_token_id=SMOL_IMAGE, pad_token_id=END)
    pixels = T.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    tokenizer.add_tokens([f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)], special_tokens=True)
    return config, T.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)


def _gemma(family: str) -> tuple[Any, Any]:
    marks = dict(boi_token="<|vision_start|>", eoi_token="<|vision_end|>", image_token="<|image_pad|>")
    if family == "gemma3":
        tokenizer = _tokenizer(marks["boi_token"], **marks)
        ids = dict(boi_token_index=START, eoi_token_index=STOP, image_token_index=IMAGE, mm_tokens_per_image=16)
        vision = _TOWER | dict(image_size=64, patch_size=16)
        config = T.Gemma3Config(text_config=TEXT | _WINDOWED, vision_config=vision, **ids)
        pixels = T.Gemma3ImageProcessor(size={"height": 64, "width": 64})
        return config, T.Gemma3Processor(pixels, tokenizer, tokenizer.chat_template, image_seq_length=16)
    unused = dict(audio_token="<|video_pad|>", boa_token="<global-img>", eoa_token="<end_of_utterance>")
    tokenizer = _tokenizer(marks["image_token"], **marks, **unused)
    ids = dict(boi_token_id=START, eoi_token_id=STOP, image_token_id=IMAGE)
    vision = _TOWER | dict(num_key_value_heads=2, head_dim=16, patch_size=4, pooling_kernel_size=2)
    vision |= dict(position_embedding_size=64, initializer_range=0.1)
    config = T.Gemma4Config(text_config=TEXT | _WINDOWED | _GEMMA4, vision_config=vision, **ids)
    pixels = T.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    parts = T.Gemma4AudioFeatureExtractor(), pixels, tokenizer, T.Gemma4VideoProcessor()
    return config, T.Gemma4Processor(*parts, chat_template=tokenizer.chat_template)


def build(family: str, folder: Path, seed: int = 0) -> Path:
    """Save a model of one of `TEXT_FAMILIES` or `VISION_FAMILIES`, with its tokenizer or processor."""
    if family in _TEXT_CONFIGS:
        return save(_TEXT_CONFIGS[family](), folder, seed)
    if family == "smolvlm":
        config, processor = _smolvlm()
    else:
        config, processor = _gemma(family) if family.startswith("gemma") else _qwen_vl(family)
    return save(config, folder, seed, processor)


def save(config: Any, folder: Path, seed: int = 0, processor: Any = None) -> Path:
    torch.manual_seed(seed)
    model = (T.AutoModelForImageTextToText if processor else T.AutoModelForCausalLM).from_config(config)
    with torch.no_grad():  # some parameters start at values that would hide a fault
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(-3)  # else the recurrent state fades at once
            elif name.endswith(("sinks", "_proj_bias", "mm_input_projection_weight")):
                weight.normal_(std=0.5)
            elif "norm" in name and not weight.any() and name.endswith("weight"):
                weight.normal_(std=0.1)  # a norm that multiplies by 1 + weight
            elif config.model_type == "gemma4" and name.endswith("q_norm.weight"):
                # Gemma 4 leaves the scale of its scores to this norm. With ones, attention would magnify rounding.
                weight.fill_(len(weight) ** -0.5)
    model.generation_config.eos_token_id = STOP_IDS
    model.save_pretrained(folder)
    (processor or _tokenizer(_QWEN_IMAGE)).save_pretrained(folder)
    return folder
