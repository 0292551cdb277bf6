"""--mode report."""

from collections.abc import Sequence


def write(save_path: str, compare: Sequence[str]) -> None:
    raise NotImplementedError
