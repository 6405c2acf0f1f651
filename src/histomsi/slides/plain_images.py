"""A PNG, JPEG or other plain image as a slide. It is decoded whole, and has no scale of its own."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from histomsi.errors import RegionError
from histomsi.slides.pyramid import COPY_AGAIN, Level, on_white, padded_with_white
from histomsi.slides.quality import require_rgb

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "JPEG2000")
MAX_PIXELS = 250_000_000  # a gigabyte of memory
MALFORMED = (OSError, ValueError, SyntaxError)


def open_plain_image(path: Path) -> ImageFile.ImageFile | None:
    """The image, not yet decoded, or None if it isn't one. `Image.open` would refuse it for its size."""
    Image.init()
    with suppress(*MALFORMED):
        with path.open("rb") as file:
            start = file.read(16)
        for factory, accepts in (Image.OPEN[name] for name in FORMATS):
            if accepts and accepts(start) is True:
                return factory(path, str(path))  # type: ignore[arg-type]
    return None


class ImagePyramid:
    mpp: tuple[float, float] | None = None  # an image's dots per inch are a printer's, not a scanner's

    def __init__(self, image: ImageFile.ImageFile) -> None:
        self._image = image
        self.levels = [Level(*image.size, 1.0)]
        self.bounds = (0, 0, *image.size)
        with image:  # closes the file, and keeps the pixels
            if image.width * image.height > MAX_PIXELS:
                raise RegionError(
                    f"too large to read: a plain image of over {MAX_PIXELS:,} pixels", "Export it as a tiled TIFF"
                )
            require_rgb(Image.getmodebase(image.mode) != "L", 8)
            try:
                image.load()
            except MALFORMED as error:
                raise RegionError(f"damaged or truncated image ({error})", COPY_AGAIN) from error

    def read(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        def inside(x: int, y: int, wide: int, tall: int) -> np.ndarray:
            return on_white(self._image.crop((x, y, x + wide, y + tall)))

        return padded_with_white(inside, self.levels[0], left, top, width, height)

    def close(self) -> None:
        self._image.close()
