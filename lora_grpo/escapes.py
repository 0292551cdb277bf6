r"""LaTeX that lost a backslash: in JSON, Python and YAML's double quotes, "\frac" is a form feed and "rac"."""

import re

_LETTERS = {"\a": "a", "\b": "b", "\x1b": "e", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
# Text has tabs and line breaks of its own, so they count only before the rest of a command that is no word.
_COMMAND = re.compile(
    r"""( [\a\b\x1b][a-z]{2,}
        | \f(?:rac|orall|box)
        | \n(?:abla|otin|ewline)
        | \r(?:ight[a-z]*|ho|angle|floor|ceil)
        | \t(?:imes|heta|riangle|ilde|herefore|frac(?=[{\\]|\d\d(?!\w))|ext(?:bf|it|rm|sf|tt|normal)?(?=\{))
        | \v(?:ec|dots|ert|ar(?:epsilon|phi|theta))
        ) (?![a-z])
      | \$[^$\n;]{0,80}? (\neq|\t(?:o|an|au)) (?![a-z]) [^$\n;]{0,80}\$(?!\w)  # these only inside a formula
    """,
    re.VERBOSE,
)


def lost_backslash(text: str) -> str:
    """What to say about a command whose backslash was read as an escape; empty if there is none."""
    found = _COMMAND.search(text)
    if not found:
        return ""
    remains = found[1] or found[2]
    command = _LETTERS[remains[0]] + remains[1:]
    return rf"the backslash of \{command} was read as an escape, which left a control character: write \\{command}"
