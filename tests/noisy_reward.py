"""Rewards that tell a random model's replies apart."""

import time
import zlib


def score(response, answer, row):
    return 0.35 if row.get("tied") else zlib.crc32(response.encode()) % 100 / 100


def slow(response, answer, row):
    time.sleep(2)  # leaves the cores to other runs
    return score(response, answer, row)
