"""`--mode report`: one page on what a run learned, and on whether it beat another.

It reads only what a run has logged, so it needs no model, torch or network.

    runs.py       reads the folders
    scores.py     evaluations' scores by problem, and the interval of a difference
    suspects.py   rows whose gold answer is likely to be wrong
    curves.py     the charts' points
    excerpts.py   the replies that fit on the page
    sections.py   what the page says
    page/         its template, script and style. The script of the plotly package is inlined, and draws the charts

Text from data, models and tools never becomes markup: Jinja escapes what the template shows, the script makes text
nodes and escapes what it hands to plotly, and the Content-Security-Policy lets no other script run and no request out.
"""

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from lora_grpo.addons.report import excerpts, runs, sections
from lora_grpo.addons.report.scores import counted
from lora_grpo.errors import RunError, notice

_PAGE = Path(__file__).parent / "page"
_FLAGS_NAMED = 8  # on the console


def write(save_path: str, compare: Sequence[str] = ()) -> None:
    """Write `report.html` into the run's folder, and print its summary."""
    if os.environ.get("RANK", "0") != "0":  # a launcher may start several ranks
        return
    every, plotly = runs.read(save_path, compare), _plotly_script()
    page = sections.of(every)
    file = every[0].folder / "report.html"
    content = _html(page, plotly).encode(errors="replace")
    try:
        file.write_bytes(content)
    except OSError as error:
        raise RunError(f"cannot write to {file}: {error}") from error
    notice("\n".join(_summary(page)))
    notice(f"\nReport: {file} ({len(content) / 1e6:.1f} MB; it holds your prompts and replies)")


def _plotly_script() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise RunError("--mode report draws its charts with plotly: pip install plotly") from None
    return get_plotlyjs()


def _summary(page: dict[str, Any]) -> Iterator[str]:
    yield "{name}: {about}".format(**page["runs"][0])
    yield from page["progress"]
    for one in (*page["changes"], *page["between"]):
        if "unpaired" in one:
            yield f"{one['title']}: not paired, since {one['unpaired']}"
            continue
        yield f"{one['title']}: {one['scores']}"
        if "verdict" in one:
            moves = f"{one['rose']:,} {one['labels'][0]}, {one['fell']:,} {one['labels'][1]}"
            yield f"  {one['verdict']}: {one['difference']}; {moves}"
        if one.get("caveat"):
            yield f"  Warning: {one['caveat']}"
    if page["flags"]:
        names = [row[0] for row in page["flags"]]
        more = f", and {len(names) - _FLAGS_NAMED} more" if len(names) > _FLAGS_NAMED else ""
        yield f"They differ in: {', '.join(names[:_FLAGS_NAMED])}{more}"
    if page["suspects"]["checked"]:
        yield f"Suspect gold answers: {page['suspects']['count']:,} in {counted(page['suspects']['checked'], 'row')}"


def _html(page: dict[str, Any], plotly: str) -> str:
    def text(name: str) -> str:
        return (_PAGE / name).read_text(encoding="utf-8")

    script = f"{plotly};\n{text('report.js')}"
    jinja = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return jinja.from_string(text("report.html")).render(
        page,
        data=excerpts.encoded(page),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=text("report.css"),
        made=datetime.now().strftime("%Y-%m-%d %H:%M"),
    )
