"""What start-up shows of the data, so that a misreading is seen before any training."""

from lora_grpo.data.chat import CUT
from lora_grpo.data.screening import Screened
from lora_grpo.errors import notice

_SHOWN = 2000  # characters of a prompt


def show_first_prompt(part: Screened) -> None:
    """The prompt as the model sees it, and its gold answer."""
    parser, index = part.parser, part.rows[0]
    prompt, _ = parser.parse(index, parser.table.rows[index])
    text = parser.chat.render(prompt.messages, prompt.tools, len(prompt.images)).replace(CUT, "")
    lines = [f"The first prompt ({prompt.where}), as the model sees it:"]
    lines.append(quoted(text))
    gold = " or ".join(prompt.alternatives) or prompt.answer or "none"
    lines.append(f"  Gold answer: {_shortened(gold, _SHOWN // 10)}")
    notice("\n".join(lines))


def quoted(prompt: str) -> str:
    """Behind a margin, so that blank lines and the end of the text show."""
    return "\n".join(f"  | {line}" for line in _shortened(prompt, _SHOWN).split("\n"))


def _shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} more characters ...] {text[-most // 2 :]}"
