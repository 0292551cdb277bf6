"""Where add-ons join the model. `policy.describe` fills these in on the `Base`."""

from pathlib import Path
from typing import Any, Protocol

from lora_grpo.records import Source


class Images(Protocol):
    """How a vision model reads images."""

    processor: Any

    def sources(self, value: Any, folder: Path) -> list[Source]:
        """The images that a row's cell names. Paths are read from `folder`."""

    def checked_bytes(self, source: Source) -> bytes:
        """An image's file. Raises ValueError unless it can be decoded."""

    def extra_tokens(self, sources: list[Source]) -> int:
        """The tokens that images add beyond one placeholder each."""

    def inputs(self, text: str, sources: list[Source]) -> Any:
        """The processor's output for one prompt."""

    def open(self, source: Source) -> Any:
        """A Pillow image, as the model sees it."""

    def features(self, model: Any, prompt: Any) -> Any:
        """The vision tower's output for a prompt."""
