"""--prompt_template: the user's message, with columns as {name}.

Prompts are full of other braces, as in \\boxed{}, \\frac{1}{2} or JSON, and those stay as they are.
"""

import re

_NAME = r"\{([^\W\d][\w.-]*(?: [\w.-]+)*)\}"


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        # Nested JSON ends in }} too, so only a template that opens a doubled brace is read as str.format reads it.
        self._pattern = re.compile(r"\{\{|\}\}|" + _NAME if "{{" in text else _NAME)
        self.names = list(dict.fromkeys(name for name in self._pattern.findall(text) if name))

    def fill(self, values: dict[str, str]) -> str:
        """Braces in the values stay text."""
        return self._pattern.sub(lambda found: values[found[1]] if found[1] else found[0][0], self._text)
