"""The supervised warm-up of --mode sft. `prompts.py` hands `examples` the data, and `warm_up` is the loop's step."""
