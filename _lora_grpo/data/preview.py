"""What start-up shows of the data, so that a misreading is seen before any training."""

from _lora_grpo.data import cells, columns
from _lora_grpo.data.chat import CUT
from _lora_grpo.data.screening import Screened
from errors import notice

_SHOWN = 2000  # characters of a prompt


def show_first_prompt(part: Screened) -> None:
    """The prompt as the model sees it, its gold answer, and the columns that were not used."""
    reader, index = part.reader, part.rows[0]
    row = reader.table.rows[index]
    example = reader.read(row)
    text = reader.chat.render(example.messages, example.tools, len(example.images)).replace(CUT, "")
    lines = [f"The first prompt ({reader.table.where(index)}), as the model sees it:"]
    lines += [f"  | {line}" for line in _shortened(text, _SHOWN).split("\n")]
    gold = " or ".join(example.gold.alternatives) or example.gold.answer or "none"
    lines.append(f"  Gold answer: {_shortened(gold, _SHOWN // 10)}")

    used = {name.lower() for key in reader.used_columns(row) for name in (key, key.partition(".")[0])}
    unused = [column for column in reader.columns.every if column.strip().lower() not in used]
    if unused:
        lines.append(f"  Unused columns, which only rewards and environments see: {', '.join(unused)}")
    for column in unused:
        if column != reader.columns.system and columns.seems_needed(column, cells.get(row, column), text):
            question = columns.named([reader.columns.prompt], reader.columns.every) or "question"
            lines.append(
                f"Warning: the column {column} is unused, so the model never sees it. If the question needs it, join "
                f"them with --prompt_template '{{{column}}} {{{question}}}', or name images with --images_key."
            )
    notice("\n".join(lines))


def _shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} more characters ...] {text[-most // 2 :]}"
