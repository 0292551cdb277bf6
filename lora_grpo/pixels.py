"""An image's colours, the same for the model and for the thumbnails in a run's logs."""

from PIL import Image


def rgba(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white
        image = image.point(lambda value: value / 256)
    return image.convert("RGBA")


def on_white(image: Image.Image) -> Image.Image:
    """RGB from RGBA, with white wherever it was transparent."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
