"""Write docs/reference/flags.md from `Options`: python scripts/flags_page.py"""

import re
import sys
from dataclasses import fields
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(_ROOT))

from lora_grpo.cli import parser  # noqa: E402
from options import Options  # noqa: E402

PAGE = _ROOT / "docs/reference/flags.md"
_OPENING = """# Flags

<!-- Written by scripts/flags_page.py. Edit options.py, and run that script. -->

`--help` prints this list. A switch is off by default, and `false` after it turns it off again. `--config FILE` reads
the same names [from a file](options.md#from-a-file), `--bf16` is `--dtype bf16`, and
[some of LightRFT's flags](options.md#lightrfts-flags) are accepted and ignored.
"""


def page() -> str:
    lines = [_OPENING]
    for title, section in parser.sections(fields(Options)).items():
        lines += [f"## {title[0].upper()}{title[1:]}", "", "| flag | meaning |", "|---|---|"]
        for option in section:
            argument = parser.argument(option)
            value = "" if option.default is False else f" {argument['metavar']}"
            meaning = re.sub(r"[*<|\[]", r"\\\g<0>", argument["help"])  # which Markdown would read
            meaning = re.sub(r"--\w+", r"`\g<0>`", meaning)
            lines.append(f"| `--{option.name}{value}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
