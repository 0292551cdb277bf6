"""Tiny random models of each family, with a byte tokenizer, so that no test needs a download."""

import tokenizers
import torch
import transformers as T

SPECIAL = ["<bos>", "<end>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<image>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
BOS, END, START, STOP, IMAGE, VIDEO, SMOL_IMAGE = range(256, 263)
STOP_IDS = [END, *range(200, 224)]  # so many that random replies end at all sorts of lengths
TEXT = dict(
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


def _tokenizer(image):
    vocab = {char: number for number, char in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer = T.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = (
        "<bos>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for c in m.content %}{% if c.type == 'image' %}" + image + "{% else %}{{ c.text }}{% endif %}{% endfor %}"
        "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return tokenizer


def _qwen_vl(family, tokenizer):
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
    ids = dict(image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=STOP)
    text, vision = TEXT | dict(rope_parameters=rope), dict(depth=2, num_heads=2, initializer_range=0.1)
    pixels, video = T.Qwen2VLImageProcessor(), T.Qwen2VLVideoProcessor()
    if family == "qwen2_vl":
        vision |= dict(embed_dim=32, hidden_size=64)
        config, processor = T.Qwen2VLConfig, T.Qwen2VLProcessor
    elif family == "qwen2_5_vl":
        vision |= dict(hidden_size=32, intermediate_size=64, out_hidden_size=64, fullatt_block_indexes=[1])
        config, processor = T.Qwen2_5_VLConfig, T.Qwen2_5_VLProcessor
    else:
        text |= dict(head_dim=16, rope_parameters=rope | dict(mrope_interleaved=True))
        vision |= dict(hidden_size=32, intermediate_size=64, out_hidden_size=64, num_position_embeddings=64)
        vision |= dict(deepstack_visual_indexes=[0, 1])
        config, processor = T.Qwen3VLConfig, T.Qwen3VLProcessor
        pixels, video = T.Qwen2VLImageProcessor(patch_size=16), T.Qwen3VLVideoProcessor()
    parts = dict(image_processor=pixels, tokenizer=tokenizer, video_processor=video)
    return config(text_config=text, vision_config=vision, **ids), processor(
        **parts, chat_template=tokenizer.chat_template
    )


def _smolvlm(tokenizer):
    vision = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    vision |= dict(image_size=64, patch_size=16, initializer_range=0.1)
    text = TEXT | dict(model_type="llama")
    config = T.Idefics3Config(text_config=text, vision_config=vision, image_token_id=SMOL_IMAGE, pad_token_id=END)
    pixels = T.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    tokenizer.add_tokens([f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)], special_tokens=True)
    return config, T.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)


def build(family, folder, seed=0):
    torch.manual_seed(seed)
    tokenizer = _tokenizer("<image>" if family == "smolvlm" else "<|vision_start|><|image_pad|><|vision_end|>")
    if family.endswith(("vl", "vlm")):
        config, saved = _smolvlm(tokenizer) if family == "smolvlm" else _qwen_vl(family, tokenizer)
        model = T.AutoModelForImageTextToText.from_config(config)
    else:
        config = {
            "llama": lambda: T.LlamaConfig(**TEXT, tie_word_embeddings=True),
            "qwen2": lambda: T.Qwen2Config(**TEXT, tie_word_embeddings=False),
            "qwen3": lambda: T.Qwen3Config(**TEXT, head_dim=32),
            "mistral": lambda: T.MistralConfig(**TEXT, sliding_window=None),
            "sliding": lambda: T.MistralConfig(**TEXT, sliding_window=8),
            "gemma2": lambda: T.Gemma2Config(
                **TEXT, head_dim=16, sliding_window=8, attn_logit_softcapping=0.5, final_logit_softcapping=2.0
            ),
        }[family]()
        model, saved = T.AutoModelForCausalLM.from_config(config), tokenizer
    model.generation_config.eos_token_id = STOP_IDS
    model.save_pretrained(folder)
    saved.save_pretrained(folder)
    return folder
