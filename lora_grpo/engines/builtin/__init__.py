"""The built-in engine: continuous batching on the transformers model, wherever torch runs.

engine.py        the weights, and how many rows fit
scheduler.py     which replies are being decoded
shared_batch.py  their prefill and their places in the caches; plain_batch.py for models that cannot share
kv_cache.py      each row's keys and values, and those of the prompts, which are held once
step.py          one token for every row, in a fixed shape; graphs.py replays it as a CUDA graph
sampler.py       from logits to tokens
fused.py         faster blocks for Llama and its like
"""
