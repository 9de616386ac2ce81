"""Finds the splits and classes in a folder of images, as people keep them."""

from __future__ import annotations

import contextlib
import re
import tempfile
import unicodedata
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from tqdm import tqdm

from ...harness.arguments import InputError
from ...harness.cache import digest
from ..files import note
from .pictures import Picture, decode

INTEL = "https://www.kaggle.com/datasets/puneet6060/intel-image-classification"
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_VALIDATION_SHARE = 4034 / 14034  # the paper's
_TEST_SHARE = 0.2
# Formats that Pillow may lack count too: better an error than photos silently left out.
_EXTENSIONS = {".avif", ".heic", ".heif", ".jxl"} | {
    extension
    for extension, name in Image.registered_extensions().items()
    if name in ("BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TGA", "TIFF", "WEBP")
}

Listing = dict[str, list[Path]]  # a split's files by class


class Images(NamedTuple):
    classes: list[str]
    splits: dict[str, list[Picture]]

    def describe(self) -> dict[str, object]:
        """Say what the data is, without saying where it lies."""
        contents = {name: [each[1:] for each in split] for name, split in self.splits.items()}
        sizes = {name: len(split) for name, split in self.splits.items()}
        return {"classes": self.classes, **sizes, "digest": digest(contents)}


def load(data: Path | None, cache: Path, per_class: int | None = None) -> Images:
    """Check every image, or a few ``per_class``, and hold out the splits that have no folder."""
    if data is None:
        raise InputError(f"pass --data with a folder of images, such as the Intel set: {INTEL}")
    folders = _split_folders(_root(data, cache))
    listings = {name: _list_classes(folder) for name, folder in folders.items()}
    classes = sorted(listings["train"])
    if len(classes) < 2:
        raise InputError(f"{folders['train']} needs a folder for each of at least two classes")
    for name, listing in listings.items():
        for label in sorted(set(classes) ^ set(listing)):
            has, lacks = ("train", name) if label in classes else (name, "train")
            raise InputError(f"class {label!r} is in {folders[has]} but not in {folders[lacks]}")

    splits = _read(listings, classes, per_class)
    if "test" not in splits and "validation" in splits:
        note(f"no test folder: testing on {folders['validation']}")
        splits["test"] = splits.pop("validation")
    for name, share in (("test", _TEST_SHARE), ("validation", _VALIDATION_SHARE)):
        if name not in splits:
            splits["train"], splits[name] = _hold_out(splits["train"], share)
            note(f"{len(splits[name])} of the training images are held out for {name}")
    if untrained := _absent(classes, splits["train"]):
        raise InputError(f"class {untrained[0]!r} has too few images to hold any out")
    images = Images(classes, {name: splits[name] for name in _SPLIT_NAMES})
    _review(images)
    return images


def _review(images: Images) -> None:
    """Show how the folder was understood, and what would make its scores mislead."""
    sizes = ", ".join(f"{len(split)} {name}" for name, split in images.splits.items())
    names = ", ".join(images.classes[:10]) + ", ..." * (len(images.classes) > 10)
    note(f"{sizes} images in {len(images.classes)} classes: {names}")
    trained = {picture.digest for picture in images.splits["train"]}
    for name in ("validation", "test"):
        split = images.splits[name]
        if copies := [picture.path for picture in split if picture.digest in trained]:
            note(f"{len(copies)} {name} images are copies of training images, such as {copies[0]}")
        if absent := _absent(images.classes, split):
            note(f"{len(absent)} classes have no {name} image, such as {absent[0]!r}")


def _absent(classes: list[str], split: list[Picture]) -> list[str]:
    present = {picture.label for picture in split}
    return [name for label, name in enumerate(classes) if label not in present]


def _entries(folder: Path) -> list[Path]:
    """List a folder without what file managers, archivers and notebooks leave in it."""
    hidden = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _root(data: Path, cache: Path) -> Path:
    if not data.exists():
        raise InputError(f"--data {data} does not exist")
    if data.is_file():
        return _unpack([data], cache)
    folders = _subfolders(data)
    # A folder of several data sets, unless "intel" is one of the user's classes.
    intel = data / "intel"
    if intel in folders and not any(_is_image(path) for path in _entries(intel)):
        return _root(intel, cache)
    archives = [path for path in _entries(data) if path.suffix.lower() == ".zip"]
    return _unpack(archives, cache) if archives and not folders else data


def _unpack(archives: list[Path], cache: Path) -> Path:
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in archives]
    folder = cache / "unpacked" / digest(stamps)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            for path in tqdm(archives, "unpacking", leave=False):
                try:
                    with zipfile.ZipFile(path) as archive:
                        archive.extractall(unfinished)
                except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
                    raise InputError(f"{path} is no folder or whole zip file: {error}") from error
            with contextlib.suppress(OSError):  # another command has unpacked it meanwhile
                Path(unfinished).rename(folder)
    return folder


def _unwrap(folder: Path) -> Path:
    """Step through folders that hold only another, as Kaggle's seg_train/seg_train does."""
    while len(inner := _subfolders(folder)) == 1 and _subfolders(inner[0]):
        folder = inner[0]
    return folder


def _split_of(folder: Path) -> str | None:
    """Recognise train, Training, seg_train, TrainImages, trainset, train2017 and the like."""
    spelled = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)
    words = {re.sub("(set|data)$", "", word.lower()) for word in spelled}
    named = (split for split, names in _SPLIT_NAMES.items() if words & set(names))
    return next(named, None)


def _split_folders(root: Path) -> dict[str, Path]:
    root = _unwrap(root)
    found: dict[str, Path] = {}
    # A split holds folders, which tells it from a class of trains.
    for folder in filter(_subfolders, _subfolders(root)):
        if split := _split_of(folder):
            if split in found:
                raise InputError(f"both {found[split]} and {folder} look like the {split} split")
            found[split] = folder
    if not found:
        if sum(bool(_split_of(folder)) for folder in _subfolders(root)) > 1:
            raise InputError(f"the splits in {root} need a folder for each class")
        for folder in _subfolders(root):
            if len({_split_of(inner) for inner in _subfolders(folder)} - {None}) > 1:
                raise InputError(
                    f"{folder} holds splits, so it is no class: pass it as --data, or put each "
                    "class inside its split"
                )
        return {"train": root}
    if "train" not in found:
        raise InputError(f"{root} has a {' and a '.join(found)} folder, but none named train")
    classes = {folder.name for folder in _subfolders(found["train"])}
    for folder in _subfolders(root):
        if folder not in found.values():
            if len(found) == 1 and classes & {inner.name for inner in _subfolders(folder)}:
                raise InputError(
                    f"is {folder} a split or a class? Name a split validation or test, and a "
                    f"class otherwise than {found['train'].name!r}"
                )
            note(f"left out {folder}: not a split with a folder for each class")
    return {split: _unwrap(folder) for split, folder in found.items()}


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _EXTENSIONS and not path.is_dir()


def _files(folder: Path) -> list[Path]:
    return [
        file for path in _entries(folder) for file in (_files(path) if path.is_dir() else [path])
    ]


def _list_classes(split: Path) -> Listing:
    listing = {}
    strays = [path for path in _entries(split) if not path.is_dir()]
    for folder in _subfolders(split):
        files = _files(folder)
        # macOS spells an accented name with other code points than Linux and Windows do.
        name = unicodedata.normalize("NFC", folder.name)
        listing[name] = [file for file in files if _is_image(file)]
        strays += [file for file in files if not _is_image(file)]
        if not listing[name]:
            raise InputError(f"class {name!r} has no images in {folder}")
    if strays:
        note(f"left out {len(strays)} files that are no images of a class, such as {strays[0]}")
    return listing


def _read(
    listings: dict[str, Listing], classes: list[str], per_class: int | None
) -> dict[str, list[Picture]]:
    """Decode everything now, so that a broken file does not end a run an hour in."""
    files = [
        (split, label, path)
        for split, listing in listings.items()
        for label, name in enumerate(classes)
        for path in listing[name][:per_class]
    ]
    splits: dict[str, list[Picture]] = {split: [] for split in listings}
    faults = []
    for split, label, path in tqdm(files, "checking", unit="image", leave=False):
        try:
            splits[split].append(Picture(path, label, decode(path)[1]))
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("\n  ".join(["mend or remove these images:", *faults]))
    return splits


def _hold_out(pictures: list[Picture], share: float) -> tuple[list[Picture], list[Picture]]:
    """Split at random, the same way for every seed, so that all seeds share cached features."""
    order = torch.randperm(len(pictures), generator=torch.Generator().manual_seed(0)).tolist()
    count = max(round(share * len(pictures)), 1)
    kept, held = sorted(order[count:]), sorted(order[:count])
    return [pictures[index] for index in kept], [pictures[index] for index in held]
