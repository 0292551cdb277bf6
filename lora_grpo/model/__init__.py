"""The base model: loading it, and computing a prefix once however many replies follow it.

The model is transformers' own. `segments.py` lays a pass's tokens out as a tree, `prefix_sharing.py` hands that to the
model's attention, and `tree.py` computes it. `equivalence.py` checks at start-up that this changes nothing, and
`paths.py` falls back to padded rows if it would. Add-ons join at `hooks.py`.
"""
