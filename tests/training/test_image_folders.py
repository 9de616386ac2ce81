"""Folders of images as people keep them."""

import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from benchmarks.harness.arguments import InputError
from benchmarks.training.image import folders, pictures

TRAIN, TEST = "seg_train/seg_train", "seg_test/seg_test"


def load(data):
    return folders.load(data, data.parent / "cache")


def sizes(data):
    return [len(split) for split in load(data).splits.values()]


def test_kaggles_layout_with_strays_and_as_a_zip(photos):
    expected = load(photos).describe()
    assert expected["classes"] == ["blue", "green", "red"]
    assert sizes(photos) == [21, 9, 9]
    unlabelled = shutil.copytree(photos / TEST / "red", photos / "seg_pred" / "seg_pred")
    shutil.copytree(unlabelled, photos / TRAIN / ".ipynb_checkpoints")
    for stray in (".DS_Store", "red/._0.jpg", "red/Thumbs.db", "red/notes.txt", "labels.csv"):
        (photos / TRAIN / stray).write_text("?")
    (photos / TEST / "red" / "0.jpg").rename(photos / TEST / "red" / "0.JPG")
    assert load(photos).describe() == expected
    shutil.make_archive(photos, "zip", photos.parent, photos.name)
    assert load(photos.with_suffix(".zip")).describe() == expected


def test_flat_splits_and_no_splits(photos):
    assert sizes(photos / TRAIN) == [17, 7, 6]
    everything = [each.path for split in load(photos / TRAIN).splits.values() for each in split]
    assert len(set(everything)) == 30
    flat = photos.parent / "flat"
    shutil.copytree(photos / TRAIN, flat / "Training")
    shutil.copytree(photos / TEST, flat / "val")
    assert sizes(flat) == [21, 9, 9]
    shutil.copytree(photos / TEST, flat / "test")
    assert sizes(flat) == [30, 9, 9]
    assert all(each.path.parent.name == "blue" for each in load(flat).splits["test"][:3])


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (7, 300), 100), (100, 100, 100)),
        (Image.new("I;16", (5, 5), 100 * 257), (100, 100, 100)),
        (Image.new("RGBA", (40, 9), (10, 20, 30, 255)), (10, 20, 30)),
        (Image.new("RGBA", (1, 1), (10, 20, 30, 0)), (255, 255, 255)),
        (Image.new("RGB", (5, 5), (255, 0, 0)).convert("P"), (255, 0, 0)),
    ],
    ids=["grey", "16 bits", "opaque", "transparent", "palette"],
)
def test_any_mode_and_size(tmp_path, image, colour):
    image.save(tmp_path / "a.PNG")
    preparation = pictures.Preparation(8, (0, 0, 0), (1, 1, 1))
    for view in (0, 1):
        pixels = preparation.tensor(pictures.Picture(tmp_path / "a.PNG", 0, ""), view)
        assert np.array_equal((255 * pixels).round().permute(1, 2, 0), np.full((8, 8, 3), colour))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
def test_a_photo_is_turned_upright(tmp_path, name):
    image, exif = Image.fromarray(np.arange(0, 240, 4, np.uint8).reshape(4, 5, 3)), Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        image.save(tmp_path / name, exif=exif)
        with Image.open(tmp_path / name) as stored:
            expected = ImageOps.exif_transpose(stored)
        assert np.array_equal(pictures.decode(tmp_path / name)[0], expected)
        assert expected.size == ((4, 5) if orientation > 4 else (5, 4))


def test_a_tag_of_the_wrong_type_does_no_harm(tmp_path):
    tags = [(0x0112, 3, 1, b"\x06"), (0x011A, 2, 3, b"72")]  # the resolution, as text
    table = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + table + bytes(4)
    Image.new("RGB", (20, 10)).save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    assert pictures.decode(tmp_path / "a.jpg")[0].size == (10, 20)


def test_threads_leave_each_crop_as_it_is(photos, monkeypatch):
    images, preparation = load(photos).splits["train"], pictures.Preparation(16, (0,), (1,))
    alone = torch.stack([preparation.tensor(picture, 3) for picture in images])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    state = torch.get_rng_state()
    assert torch.equal(preparation.batch(images, 3, torch.device("cpu")), alone)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("spelling", ["{}Set", "{}set", "{}2017", "MY_{}"])
def test_other_names_of_splits(photos, spelling):
    for split in ("Train", "Test"):
        (photos / f"seg_{split.lower()}").rename(photos / spelling.format(split))
    assert sizes(photos) == [21, 9, 9]


def test_what_would_mislead_is_noted(photos, capsys):
    shutil.copyfile(load(photos).splits["train"][0].path, photos / TEST / "blue" / "0.jpg")
    assert "copies" not in capsys.readouterr().err
    load(photos)
    said = capsys.readouterr().err
    assert "21 train, 9 validation, 9 test images in 3 classes: blue, green, red" in said
    assert "1 test images are copies of training images" in said
    folders.load(photos, photos, per_class=2)
    assert "classes have no validation image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["data/train/a", "data/test/a", "samples"], "data holds splits"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "cat holds splits"),
        (["bus/2023", "bus/2024", "train/2023", "train/2024"], "bus a split or a class"),
    ],
)
def test_a_layout_that_would_give_wrong_classes_is_refused(photos, tmp_path, paths, message):
    for path in paths:
        shutil.copytree(photos / TEST / "red", tmp_path / "mine" / path)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "mine")


def test_every_corrupt_image_is_named(photos):
    cut, empty = photos / TRAIN / "red" / "3.jpg", photos / TEST / "blue" / "1.jpg"
    cut.write_bytes(cut.read_bytes()[:-80])
    empty.write_bytes(b"")
    with pytest.raises(InputError) as error:
        load(photos)
    assert str(cut) in str(error.value) and str(empty) in str(error.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / TEST / "red"), "'red' is in .*seg_train but not in"),
        (lambda root: shutil.rmtree(root / TRAIN / "red"), "'red' is in .*seg_test but not in"),
        (lambda root: (root / TRAIN / "pink").mkdir(), "class 'pink' has no images"),
        (
            lambda root: (
                shutil.rmtree(root / "seg_train") or (root / "val" / "a").mkdir(parents=True)
            ),
            "none named train",
        ),
        (lambda root: shutil.copytree(root / TRAIN, root / "train"), "look like the train split"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_bad_layout_is_named(photos, damage, message):
    damage(photos)
    with pytest.raises(InputError, match=message):
        load(photos)
