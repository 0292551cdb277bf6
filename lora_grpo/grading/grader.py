"""Formulas go to math-verify in child processes, since only a process can be stopped in the middle of 9^9^9^9."""

import functools
import importlib.util
import logging
import os
import re
from dataclasses import replace
from typing import Any

from lora_grpo import loop
from lora_grpo.errors import RunError
from lora_grpo.user.pool import Pool

_TIME_LIMIT = 5  # seconds for one comparison
_SIX_DIGITS = 2e-6  # relative error


def verify(answer: str, gold: str) -> bool:
    """Whether two pieces of LaTeX mean the same. One that takes too long to compare is wrong."""
    if not is_installed():
        raise RunError(f"the gold answer {gold} is a formula, which needs one more package: pip install math-verify")
    return loop.run(_verify(answer, gold))


@functools.cache
def is_installed() -> bool:
    return bool(importlib.util.find_spec("math_verify"))


async def _verify(answer: str, gold: str) -> bool:
    async with _graders().free_host() as host:
        process = await host.live_process()
        return await process.run(_compare, (answer, gold), _TIME_LIMIT, on_main=True) is True


@functools.cache
def _graders() -> Pool:
    return Pool([("the grader of formulas", _prepare, ())])


os.register_at_fork(after_in_child=_graders.cache_clear)  # they answer to the parent

# The rest runs in the children.


def _prepare() -> None:
    logging.disable()  # math-verify warns that it has no time limit of its own
    _read(r"\sqrt{2}")  # the first parse is slow, and must not count against an answer


def _read(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Its own list of units would read 4ab as 4.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    latex = LatexExtractionConfig(normalization_config=normalization)
    return parse(f"${text}$", [latex], "no_fallback", "first_match", parsing_timeout=None)


def _compare(answer: str, gold: str) -> bool:
    import math_verify

    if re.search(r"\\(?:cong|sim|parallel|perp)\b", answer + gold):
        return False  # it would take \angle 1 \cong \angle 3 for its last number
    try:
        given, wanted = _read(answer), _read(gold)
        return bool(math_verify.verify(wanted, given, timeout_seconds=None)) and not _differ(given[0], wanted[0])
    except Exception:  # sympy raises many kinds on nonsense
        return False


def _differ(given: Any, wanted: Any) -> bool:
    """What math-verify lets pass: it takes all tiny numbers for 0."""
    import sympy

    if isinstance(given, sympy.MatrixBase | sympy.Tuple) and type(given) is type(wanted):
        return any(_differ(*pair) for pair in zip(given, wanted, strict=False))
    if not all(isinstance(one, sympy.Expr) and one.is_number and one.is_finite for one in (given, wanted)):
        return False
    if given == wanted or not abs(wanted.evalf()) < 1:
        return False
    return bool(abs((given - wanted).evalf(30)) > _SIX_DIGITS * abs(wanted.evalf(30)))
