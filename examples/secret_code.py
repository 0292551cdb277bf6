"""Write a small task whose rule is never stated: python examples/secret_code.py FOLDER

The code of a number is its digits backwards. A model that has seen no example never hits on that, so every group is
tied. `secret_code.sh` shows it a few worked replies first.
"""

import json
import random
import sys
from itertools import permutations
from pathlib import Path


def _write(folder: Path) -> None:
    numbers = ["".join(digits) for digits in permutations("123456789", 4)]
    random.Random(0).shuffle(numbers)
    folder.mkdir(parents=True, exist_ok=True)
    for split, some in (("test", numbers[:100]), ("train", numbers[100:])):
        rows = ({"question": f"Encode {number}", "answer": number[::-1]} for number in some)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
