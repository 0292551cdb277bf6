"""An agent with typed output, on the `openai` client's `parse`. `typed_agent.sh` trains it as it stands.

The model is shown the schema, and nothing constrains it, so it must learn to write replies that parse.
To write the task's data: python examples/typed_agent.py FOLDER
"""

import json
import random
import sys
from itertools import product
from pathlib import Path
from typing import Any

from openai import DefaultHttpxClient, LengthFinishReasonError, OpenAI
from pydantic import BaseModel, ValidationError

HTTP = DefaultHttpxClient()  # one for all episodes, since each new one loads the certificates again
QUESTION = "Write the name and the age as a JSON object: {} is {} years old."


class Person(BaseModel):
    name: str
    age: int


def extract(messages: list[Any], row: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    try:
        completion = client.chat.completions.parse(model="policy", messages=messages, response_format=Person)
    except (ValidationError, LengthFinishReasonError):
        return {"score": 0, "parses": 0, "right": 0}
    is_right = completion.choices[0].message.parsed == Person(name=row["name"], age=row["age"])
    return {"score": 1 if is_right else 0.25, "parses": 1, "right": int(is_right)}


def _write(folder: Path) -> None:
    names = ["Ada", "Omar", "Mei", "Ivan", "Sara", "Raj", "Lena", "Tom", "Nina", "Paul"]
    people = list(product(names, range(18, 80)))
    random.Random(0).shuffle(people)
    folder.mkdir(parents=True, exist_ok=True)
    for split, some in (("test", people[:32]), ("train", people[32:])):
        rows = ({"question": QUESTION.format(name, age), "name": name, "age": age} for name, age in some)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
