"""The base model: loading it, and computing a prefix once however many replies follow it."""
