"""Where add-ons join the model. `policy.describe` puts these on the `Base`, and a dense text model has none.

    hook            what it does                                       who uses it
    `Images`        reads a prompt's images, and embeds them           vision models
    `WeightFormat`  loads weights that are not plain floats            4 bits, FP8, MXFP4
    `LayerHook`     changes layers of a model that was just built      recurrent layers
    `ExpertsHook`   multiplies through routed experts and adapters     mixtures of experts

A hook is a module's function or a plain object, so that a `Base` can be pickled for another process.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lora_grpo.records import Source

if TYPE_CHECKING:
    from torch import Tensor

    from lora_grpo.model.linear import Overlay
    from lora_grpo.model.segments import Segment
    from lora_grpo.model.tree import Tree

# It is given every model that the `Base` builds, with or without weights, and changes it in place.
LayerHook = Callable[[Any], None]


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

    def embed(self, model: Any, tree: Tree, ids: Tensor) -> tuple[dict[str, Any], dict[Segment, Tensor]]:
        """For a pass with images: the decoder's arguments in place of `ids`, which is [1, tokens].

        It also gives the positions, [axes, tokens] on the CPU, of each segment that does not simply count its tokens.
        """


class WeightFormat(Protocol):
    """How quantised weights are loaded."""

    def load_arguments(self, config: Any) -> dict[str, Any]:
        """More arguments for `from_pretrained`."""

    def after_loading(self, model: Any) -> None:
        """Finish the model that `from_pretrained` gave."""

    def in_skeleton(self, model: Any) -> None:
        """Give a model without weights the layers that loading would give it."""

    def dequantise(self, model: Any) -> None:
        """Give a loaded model plain linear layers in fp32."""


class ExpertsHook(Protocol):
    def __call__(self, module: Any, name: str, overlay: Overlay, adapted: dict[str, Any]) -> Callable[..., Tensor]:
        """The forward of one block's routed experts, with the overlay's adapter and that in PEFT's `adapted` layers."""
