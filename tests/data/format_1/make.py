"""How these folders were made: `PYTHONPATH=OLD:OLD/tests python make.py`, where OLD holds commit 38156d6.

Each has a `base` model, a `run` of three steps, and the adapter that the same code reached one step later.
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from gpu_checks import tiny

import train_colocate
from options import Options

SIZES = tiny.TEXT | dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, tie_word_embeddings=True)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, shared_expert_intermediate_size=8)
RUNS = {
    "dense": (transformers.LlamaConfig(**SIZES), "--init_lora_weights pissa --target_modules v_proj down_proj"),
    "experts": (transformers.Qwen2MoeConfig(**SIZES, **EXPERTS), ""),
}
FLAGS = (
    "--pretrain base --rewards ../../../noisy_reward.py:score --dtype fp32 --lora_rank 2 --rollout_batch_size 2 "
    "--n_samples_per_prompt 4 --generate_max_len 6 --actor_learning_rate 3e-3 --use_kl_loss --sync_interval 2 "
    "--save_steps 2 --eval_steps 2 --max_eval_samples 2 --load_checkpoint"
)

here = Path(__file__).resolve().parent
for name, (config, more) in RUNS.items():
    shutil.rmtree(here / name, ignore_errors=True)
    (here / name).mkdir()
    os.chdir(here / name)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    tiny._tokenizer("").save_pretrained("base")
    train_colocate.main(Options.parse(f"{FLAGS} {more} --max_steps 3 --save_path run".split()))
    with tempfile.TemporaryDirectory() as scratch:
        later = shutil.copytree("run", f"{scratch}/run")
        train_colocate.main(Options.parse(f"{FLAGS} {more} --max_steps 4 --save_path {later}".split()))
        shutil.copy(f"{later}/final_ckpt/adapter_model.safetensors", "after_step_4.safetensors")
