"""Find the one answer that a reply gives. `equality` decides whether it equals the gold answer.

Exactly one answer is read, so that a reply gains nothing by listing several. docs/reference/rewards.md has the rules.
A whole reply is only ever searched for markers, in linear time. Every other pattern sees `LONGEST` characters.
"""

import re

from lora_grpo.grading import equality, notation
from lora_grpo.grading.notation import LINK, LONGEST
from lora_grpo.grading.thinking import conclusion

_BOX = r"\\(?:boxed|fbox|framebox) ?\{"
_STATED = (
    r"(?i)(?:(?<!this )\banswer|\b(?:correct|right|best) (?:option|choice))(?:\*\*)?(?: is\b:?| ?[:=])"
    r"|答案(?:\*\*)?(?:[是为為]:?|:)|故选:?"
)
_END_OF_CLAUSE = r"\.\s|\n|[，。；]|,? (?:since|because|as|which)\b"
_HEDGE = r"\d.*(?:\b(?:or|maybe|perhaps|possibly)\b|或).*\d"
_BARE_SUM = r"[\d.]+(?: ?(?:[-+*×]|\\times|\\cdot) ?[\d.]+)+"  # 9 + 9 repeats a question, and answers nothing

# Mathematics within prose: between delimiters, or recognised by its looks. "$5 and $6" are two prices.
_DELIMITED = r"\$\$([^$]+)\$\$|(?<!\\)\$((?:\\.|[^$\\\n])+)\$(?!\d)|\\\((.+?)\\\)|\\\[((?s:.)+?)\\\]"
_LATEX = r"(?:(?:-?[\d.]++ ?|-)?\\(?:[dt]?frac|sqrt|pi)(?: ?\{(?:[^{}]|\{[^{}]*+\})*+\}|\d)*+ ?)++"
_ROOT = r"(?:\d+ ?\*? ?)?(?:(?:sqrt|√) ?\([^()]*\)|√\d+|π|\bpi\b)"
_POINT = rf"[(\[]{notation.NUMBER}(?:, {notation.NUMBER})+[)\]]"
_VALUE = rf"{notation.DATE}|{notation.TIME}|\d+:\d+|{_POINT}|{_LATEX}|{_ROOT}|{notation.LIST}"
_EXPRESSION = rf"(?:{_VALUE})(?:(?: [-+*/] |[+*^]|\*\*)(?:{_VALUE})(?:i\b)?)*"

_MOST_STATEMENTS = 5  # of "the answer is", counted from the end
_SHORT_REPLY = 40  # characters; a longer one is not taken for nothing but an answer


def is_right(response: str, gold: str) -> bool:
    """Whether the reply's answer is the gold one: word for word as it stands, or by the value in it."""
    if equality.same_text(_wording(response), gold) and gold.strip():
        return True
    given = extract(response)
    return given is not None and equality.equal(given + _qualifier(given, response), gold)


def extract(response: str) -> str | None:
    """The single answer of a reply: the marked one, else the stated one, else its last value."""
    text = conclusion(response)
    tagged = _tagged(text)
    if tagged is not None:
        is_sentence = len(tagged) > LONGEST or notation.has_prose(tagged)
        if not is_sentence or notation.quantity(notation.clean(tagged[:LONGEST])):
            return tagged or None
        if len(tagged) <= LONGEST and re.search(_HEDGE, tagged):
            return tagged
        return _in_prose(tagged) or tagged[:LONGEST]
    answer = marked(text)
    return _in_prose(text) if answer is None else answer or None


def marked(text: str) -> str | None:
    """The answer that `text` marks as final, outside its thinking: in a box, an `<answer>` tag or a `#### 18` line."""
    text = conclusion(text)
    if (tagged := _tagged(text)) is not None:
        return tagged[:LONGEST]
    if (boxed := _last_boxes(text)) is not None:
        return boxed
    if "####" in text:
        line, _, rest = text.rpartition("####")[2].strip().partition("\n")
        if not rest or notation.quantity(notation.clean(line[:LONGEST])):  # else a Markdown heading
            return line.strip()[:LONGEST]
    return None


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{}`, if there is one and it closes."""
    starts = [match.end() for match in re.finditer(_BOX, text)]
    braced = _up_to_closing_brace(text, starts[-1]) if starts else None
    return None if braced is None else braced.strip()


def _up_to_closing_brace(text: str, start: int) -> str | None:
    depth, tail = 1, text[start : start + LONGEST]
    for brace in re.finditer(r"\\.|[{}]", tail):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return tail[: brace.start()]
    return None


def _last_boxes(text: str) -> str | None:
    r"""The last box, and those that a word such as `or` joins to it: `\boxed{2} or \boxed{3}` is one list."""
    boxes = list(re.finditer(_BOX, text))
    items: list[str] = []
    next_start = None
    for box in reversed(boxes[-10:]):
        content = _up_to_closing_brace(text, box.end())
        if content is None:
            break
        if next_start is not None:
            between = text[box.end() + len(content) + 1 : next_start]
            if len(between) > _SHORT_REPLY or not re.fullmatch(r", ?|,? ?(?:or|and|或|和)", notation.clean(between)):
                break
        items.insert(0, content.strip())
        next_start = box.start()
    return ", ".join(dict.fromkeys(items)) if items else None


def _tagged(text: str) -> str | None:
    """The content of the last `<answer>` tag, unless a box within or after it says more exactly."""
    before, closing, after = text.rpartition("</answer>")
    _, opening, content = before.rpartition("<answer>")
    if not (opening and closing) or last_box(content + after) is not None:
        return None
    return content.strip()


def _wording(response: str) -> str:
    """The answer before any value is picked out of it, for a gold answer such as `Apollo 11` or a JSON object."""
    answer = marked(response)
    if answer is not None:
        return answer
    text = conclusion(response)
    statements = _statements(notation.plain_signs(text))
    return _clause(statements[-1]) if statements else text


def _qualifier(given: str, response: str) -> str:
    """What a sentence adds to the answer that was picked out of it: a number's measure, or the value of an option."""
    if given == marked(response):
        return ""
    text = conclusion(response)
    text = notation.plain_signs(_tagged(text) or text)
    mention = re.compile(rf"(?<![\w.]){re.escape(given)}(?![.,]?\d)")
    statements = [statement for statement in _statements(text) if mention.search(statement)]
    parts = mention.split(statements[-1], 1) if statements else mention.split(text)
    rest = parts[-1][:LONGEST] if len(parts) > 1 else ""
    if re.fullmatch(r"[A-J]", given) and rest.startswith((") ", ". ", ": ")):
        value = _clause(rest[2:])
        is_value = len(value.split()) == 1 or not notation.has_prose(value) or notation.quantity(notation.clean(value))
        return f") {value}" if is_value else ""
    return notation.measure(rest.partition("\n")[0]) if given[-1] in "0123456789}" else ""


def _statements(text: str) -> list[str]:
    """What follows each of the last few "the answer is"."""
    return [part.strip("* \n")[:LONGEST] for part in re.split(_STATED, text)[1:][-_MOST_STATEMENTS:]]


def _clause(statement: str) -> str:
    on_one_line = re.sub(_DELIMITED, lambda formula: " ".join(formula.group().split()), statement)
    return re.split(_END_OF_CLAUSE, on_one_line)[0].strip()


def _in_prose(text: str) -> str | None:
    """The answer of a text that marks none: an option, a stated value, a short reply itself, or the last value."""
    text = notation.plain_signs(text).strip()
    statements = _statements(text)
    ending = statements[-1] if statements else text[:LONGEST].strip("*")
    if re.fullmatch(r"\(?[A-J][.):] .{1,60}", ending):  # B. Paris
        return equality.chosen_letter(ending) or ending
    clauses = [clause for clause in map(_clause, statements) if clause]
    if clauses:
        with_numbers = [clause for clause in clauses if re.search(r"\d", clause)]  # not "I hope the answer is clear"
        return _stated_value((with_numbers or clauses)[-1])
    if len(text) <= _SHORT_REPLY and "\n" not in text:
        is_formula = not notation.has_prose(text) and re.search(rf"\\[a-z]|[√π^]|\d[a-z]|sqrt|^{_POINT}", text)
        if is_formula or (len(text.split()) == 1 and not re.search(r"\d", text)):
            return text
    return _last_value(text)


def _stated_value(clause: str) -> str | None:
    """The first value of a clause that follows "the answer is"."""
    clause = clause.rstrip(".!* ")
    if re.search(_HEDGE, clause) or clause.startswith("not "):
        return clause  # it equals no single value
    if aside := re.fullmatch(rf"({notation.NUMBER})\** (?:\([^()]*\)|[^\w\\]+)", clause):  # 18 (9 + 9), 18 :)
        return aside[1]
    if re.search(r"\d", clause) and notation.has_prose(clause):
        values = _values(clause, _EXPRESSION)
        if values and "=" in clause and "=" not in values[0]:
            values = _values(clause.rpartition("=")[2], _EXPRESSION)
        clause = values[0] if values else ""
    return None if re.fullmatch(_BARE_SUM, clause.strip("$ ")) else clause or None


def _last_value(text: str) -> str | None:
    digit = re.search(r"\d", text[::-1])
    end = len(text) - digit.start() + _SHORT_REPLY if digit else len(text)  # with the rest of its formula
    values = _values(text[:end][-LONGEST:], _VALUE)
    with_numbers = [value for value in values if re.search(r"\d", value)]
    value = (with_numbers or values)[-1] if values else None
    return None if value and re.fullmatch(_BARE_SUM, value) else value


def _values(text: str, pattern: str) -> list[str]:
    """The delimited formulas of some prose, and the matches of `pattern` between them. A list is one value."""
    text = re.sub(r"(?<=[a-z]m)\^\{?[23]\b\}?|(?<=\bm)\^\{?[23]\b\}?|(?<=ft|in)\^\{?[23]\b\}?", "", text)  # of a unit
    values: list[str] = []
    position, finder = 0, re.compile(f"(?P<formula>{_DELIMITED})|{pattern}")
    end_of_last = 0
    while match := finder.search(text, position):
        value, position = match.group(), match.end()
        if match["formula"]:
            value = next(filter(None, match.groups()[1:5])).strip()
            if re.search(r"\s[A-Za-z]{3,}\s", re.sub(notation.TEXT, "", value)):  # prose between two dollar signs
                position = match.start() + 1
                continue
        if values and re.fullmatch(LINK, text[end_of_last : match.start()]):
            values[-1] += ", " + value.strip()
        else:
            values.append(value.strip())
        end_of_last = match.end()
    return values
