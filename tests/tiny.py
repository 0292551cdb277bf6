"""The tiny random models, under the name that the tests use."""

from _lora_grpo.tiny import *  # noqa: F403
