"""Write a small task whose answer is only in the picture: python examples/colour_code.py FOLDER

Every question is the same, and the colour of the shape decides the letter, so a model that does
not look scores a third at best. `colour_code.sh` trains on it.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

_COLOURS = {"A": (220, 30, 30), "B": (30, 170, 50), "C": (30, 60, 220)}
_QUESTION = "<image>Which colour is the shape?\nA. red\nB. green\nC. blue\nAnswer with the letter."


def _write(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 480), ("test", 102)):
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(count):
                letter, path = list(_COLOURS)[number % 3], f"images/{split}{number}.png"
                image, size = Image.new("RGB", (128, 128), "white"), rng.randint(60, 100)
                x, y = rng.randint(0, 128 - size), rng.randint(0, 128 - size)
                red, green, blue = (value + rng.randint(-25, 25) for value in _COLOURS[letter])
                draw = ImageDraw.Draw(image)
                rng.choice([draw.ellipse, draw.rectangle])((x, y, x + size, y + size), fill=(red, green, blue))
                image.save(folder / path)
                print(json.dumps({"question": _QUESTION, "image": path, "answer": letter}), file=file)


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
