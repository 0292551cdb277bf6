"""Rewards that tell a random model's replies apart."""

import zlib


def score(response, answer, row):
    return 0.35 if row.get("tied") else zlib.crc32(response.encode()) % 100 / 100
