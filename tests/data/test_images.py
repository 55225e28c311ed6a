import gzip
import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image

import tabane as tb
from tabane.data import DataLoader, ImageFolder, read_idx, read_image

PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def saved(path, image=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(1, PIXELS), (2, PIXELS[:, ::-1]), (3, PIXELS[::-1, ::-1]), (6, np.rot90(PIXELS)), (8, np.rot90(PIXELS, -1))],
)
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_an_image_is_turned_upright(tmp_path, orientation, stored, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(read_image(saved(tmp_path / name, stored, exif=exif)), PIXELS.transpose(2, 0, 1))


@pytest.mark.parametrize(
    "image",
    [GREY, GREY.astype(np.uint16) * 257, np.dstack([GREY, np.full_like(GREY, 255)]), np.dstack([GREY] * 3)],
    ids=["grey", "16 bits", "grey and alpha", "colour"],
)
def test_greys(tmp_path, image):
    assert read_image(saved(tmp_path / "a.png", image)).tolist() == [GREY.tolist()] * 3
    assert read_image(tmp_path / "a.png", mode="L").tolist() == [GREY.tolist()]


def test_transparency_shows_white(tmp_path):
    path = saved(tmp_path / "a.png", np.uint8([[[9, 9, 9, 0], [0, 0, 0, 51], [7, 7, 7, 255]]]))
    assert read_image(path)[0].tolist() == [[255, 204, 7]]
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    assert read_image(saved(path, palette, transparency=0))[:, 0].T.tolist() == [[255, 255, 255], [40, 50, 60]]


def test_a_size_takes_the_centre_of_the_upright_image(tmp_path):
    exif, stripes = Image.Exif(), np.full((600, 100, 3), 255, np.uint8)
    exif[0x0112], stripes[150:450] = 6, (200, 0, 0)
    path = saved(tmp_path / "a.jpg", Image.fromarray(stripes).convert("CMYK"), exif=exif, quality=95)
    np.testing.assert_allclose(read_image(path, (4, 8)).transpose(1, 2, 0), np.tile([200, 0, 0], (4, 8, 1)), atol=4)


def test_a_folder_as_people_keep_it(tmp_path):
    accented = unicodedata.normalize("NFD", "éléphant")
    for name in f"{accented}/1.png", "zebra/b.PNG", "zebra/more/a.bmp", "cover.png", ".ipynb_checkpoints/1.png":
        saved(tmp_path / name)
    saved(tmp_path / "zebra/really a png.jpg", PIXELS[:2], format="PNG")
    for name in "zebra/.DS_Store", "zebra/._b.PNG", "zebra/Thumbs.db", "__MACOSX":
        (tmp_path / name).write_bytes(b"\0")
    (tmp_path / "zebra/more/loop").symlink_to(tmp_path / "zebra")
    folder = ImageFolder(tmp_path)
    assert (folder.classes, folder.targets.tolist()) == (["zebra", "éléphant"], [0, 0, 0, 1])
    assert folder.skipped == [str(tmp_path / "cover.png"), str(tmp_path / "zebra/Thumbs.db")]
    assert [x.shape[1] for x in next(iter(DataLoader(folder, 4)))[0]] == [4, 4, 2, 4]
    sized = ImageFolder(tmp_path, lambda x: x[:1], size=3, classes=["ant", accented, "zebra"])
    images, labels = next(iter(DataLoader(sized, 4)))
    assert (images.shape, images.dtype, labels.tolist()) == ((4, 1, 3, 3), np.uint8, [2, 2, 2, 1])


def test_folders_that_would_give_wrong_labels_are_refused(tmp_path):
    saved(tmp_path / "cat/1.png")
    with pytest.raises(FileNotFoundError, match="cat has no folders"):
        ImageFolder(tmp_path / "cat")
    with pytest.raises(ValueError, match="cat is not one of the classes"):
        ImageFolder(tmp_path, classes=["dog"])
    (tmp_path / "bat").mkdir()
    with pytest.raises(FileNotFoundError, match="bat has no images"):
        ImageFolder(tmp_path)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-20], lambda x: b"<html>"])
def test_a_broken_image_is_named(tmp_path, damage):
    path = saved(tmp_path / "cat/1.jpg")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tb.FormatError, match=r"cat/1\.jpg is not a readable image"):
        list(DataLoader(ImageFolder(tmp_path)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("code", "letter"), [(8, "B"), (9, "b"), (11, "h"), (12, "i"), (13, "f"), (14, "d")])
def test_idx(tmp_path, pack, code, letter):
    (tmp_path / "a.gz").write_bytes(pack(struct.pack(f">HBB2I6{letter}", 0, code, 2, 2, 3, *range(6))))
    array = read_idx(tmp_path / "a.gz")
    assert array.tolist() == [[0, 1, 2], [3, 4, 5]] and array.dtype == np.dtype(letter)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"<html>", "is not an IDX file"),
        (b"\0\0\x08\x02\0\0\0\x01", "is not an IDX file"),
        (b"\0\0\x08\x01\0\0\0\x03ab", r"has 2 bytes of values, and its shape \(3,\) needs 3"),
        (gzip.compress(bytes(99), mtime=0)[:-9], "is a damaged gzip file"),
    ],
)
def test_a_broken_idx_file_is_named(tmp_path, raw, message):
    (tmp_path / "labels").write_bytes(raw)
    with pytest.raises(tb.FormatError, match=f"labels {message}"):
        read_idx(tmp_path / "labels")
