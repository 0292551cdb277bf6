"""Machinery that the top-level modules use and that a researcher seldom edits. No name in here is a promise."""

from _lora_grpo import imports

# The one thing that importing does, since it must come before our modules import each other. It changes
# nothing unless a user's file, such as their own rewards.py, has taken the name of one of them.
imports.protect_ours()
