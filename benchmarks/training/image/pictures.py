"""Decodes image files, and turns them into a network's input."""

from __future__ import annotations

import hashlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor
from torchvision import transforms

from ...harness.arguments import InputError

# Part of every cached feature's origin: raise it whenever this file changes a pixel.
VERSION = 1
# Pillow's guesses at what a broken file is come as any of these.
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GLOBAL_GENERATOR = threading.Lock()  # torchvision's transforms take no other


class Picture(NamedTuple):
    path: Path
    label: int
    digest: str  # of the file's bytes


def decode(path: Path) -> tuple[Image.Image, str]:
    """Return the image in RGB as a viewer shows it, upright and on white, and the file's digest."""
    try:
        content = path.read_bytes()
        image = _upright(Image.open(io.BytesIO(content)))
        return _to_rgb(image), hashlib.sha256(content).hexdigest()
    except UnidentifiedImageError:
        raise InputError(f"{path}: not an image that Pillow can read") from None
    except _DECODING_ERRORS as error:
        raise InputError(f"{path}: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Not ``exif_transpose``: it writes the tags anew, and fails on one of the wrong type."""
    image.load()  # which turns a TIFF by itself, and drops its tag
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them
        levels = np.asarray(image, dtype=np.float64)
        white = 1 if image.mode == "F" else 65535
        if not (levels.min() >= 0 and levels.max() <= white):
            raise ValueError(f"its grey levels are not within 0 to {white}; save it with 8 bits")
        image = Image.fromarray(np.round(levels * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


class Preparation(NamedTuple):
    """How a backbone wants its pixels."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def tensor(self, picture: Picture, view: int) -> Tensor:
        """View 0 is the whole image. Any other is a random crop and flip, always the same one."""
        image = decode(picture.path)[0].resize((self.size, self.size), Image.Resampling.BILINEAR)
        if view:
            seed = hashlib.sha256(f"{picture.digest} {view}".encode()).digest()[:7]
            with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int.from_bytes(seed, "big"))
                image = transforms.RandomResizedCrop(self.size)(image)
                image = transforms.RandomHorizontalFlip()(image)
        return transforms.Normalize(self.mean, self.std)(transforms.ToTensor()(image))

    def batch(self, pictures: list[Picture], view: int, device: torch.device) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # or a GPU waits for the decoder
            pixels = torch.stack(list(pool.map(self.tensor, pictures, [view] * len(pictures))))
        return pixels.to(device, memory_format=torch.channels_last)
