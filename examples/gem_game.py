"""One of GEM's games (pip install gem-llm), through a factory: --environment examples/gem_game.py:guess_the_number"""

from typing import Any

import gem


def guess_the_number() -> Any:
    return gem.make("game:GuessTheNumber-v0-easy")
