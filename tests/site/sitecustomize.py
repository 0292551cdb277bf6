"""Runs first in the tests' child processes. Collecting garbage takes a fifth of the time of importing torch."""

import gc

gc.set_threshold(50_000)
