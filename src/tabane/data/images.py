"""Images in a folder for each class."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tabane.data.arguments import at_least
from tabane.data.datasets import digest_of
from tabane.data.extras import from_extra
from tabane.data.lines import FilePath
from tabane.ir.types import Array
from tabane.tensors.serialization import FormatError

# HEIC needs a plug-in for Pillow. Without one, such photos should fail by name and not vanish from the set.
_SUFFIXES = {f".{x}" for x in "avif bmp gif heic heif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()}  # noqa: SIM905


def read_image(path: FilePath, size: int | Sequence[int] | None = None, mode: str = "RGB") -> Array:
    """An image as a viewer shows it, upright and over white, in bytes of shape (channels, height, width).

    Args:
        size: one side, or (height, width). The image is scaled to cover it, and its centre is cut out.
        mode: "RGB", or "L" for one grey channel.
    """
    pillow, operations = from_extra("PIL.Image", "vision"), from_extra("PIL.ImageOps", "vision")
    sides = _checked(size, mode)
    with Path(path).expanduser().open("rb") as file:
        try:
            pillow.init()
            # Contents decide the format, since suffixes lie. EPS is a program, which Pillow would have Ghostscript run.
            image = pillow.open(file, formats=[name for name in pillow.ID if name != "EPS"])
            if sides:
                image.draft(None, (2 * max(sides),) * 2)  # a large JPEG decodes faster at a fraction of its size
            operations.exif_transpose(image, in_place=True)
            image = _opaque(_in_bytes(image, pillow), pillow).convert(mode)
        except Exception as error:  # Pillow's decoders raise many classes
            fault = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise FormatError(f"{path} is not a readable image ({fault}); replace it or remove it.") from None
    if sides:
        image = operations.fit(image, sides[::-1], pillow.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def _checked(size: int | Sequence[int] | None, mode: str) -> tuple[int, ...] | None:
    if mode not in ("RGB", "L"):
        raise ValueError(f"mode must be 'RGB' or 'L', got {mode!r}.")
    sides = size if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size is one side or (height, width), got {size!r}.")
    return None if size is None else tuple(at_least(1, "size", side) for side in sides)


def _in_bytes(image: Any, pillow: Any) -> Any:
    """Pillow's own conversion would clip 16-bit greys at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F" or not 0 <= values.min() <= values.max() < 1 << 16:
        raise ValueError("its 32-bit values have no standard scale")
    return pillow.fromarray((values >> 8).astype(np.uint8))


def _opaque(image: Any, pillow: Any) -> Any:
    if not image.has_transparency_data:
        return image
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))


class ImageFolder:
    """(image, label) for each image under `root/CLASS/`, as `read_image` reads it. Hidden files are passed over.

    Args:
        transform: called on each image, in the loader's workers.
        classes: the names in the order of their labels, such as the training set's. By default, the folders', sorted.

    Attributes:
        samples: each image's path and label.
        skipped: the other files, which are not images or are in no class's folder.
    """

    def __init__(
        self,
        root: FilePath,
        transform: Callable[[Array], Any] | None = None,
        *,
        size: int | Sequence[int] | None = None,
        mode: str = "RGB",
        classes: Sequence[str] | None = None,
    ) -> None:
        self.root, self.transform = Path(root).expanduser(), transform
        self.size, self.mode = _checked(size, mode), mode
        from_extra("PIL.Image", "vision")
        entries = _listed(self.root)
        folders = {_composed(entry.name): entry for entry in entries if entry.is_dir()}
        if not folders:
            raise FileNotFoundError(f"{root} has no folders; put each class's images in a folder of its name.")
        self.classes = list(folders if classes is None else map(_composed, classes))
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self.samples: list[tuple[str, int]] = []
        self.skipped = [entry.path for entry in entries if not entry.is_dir()]
        for name, folder in folders.items():
            if name not in self.class_to_idx:
                raise ValueError(f"{folder.path} is not one of the classes {self.classes!r:.200}.")
            self._add(folder.path, self.class_to_idx[name], may_be_empty=classes is not None)
        self.targets = np.array([label for _, label in self.samples], np.int64)
        self.digest = digest_of(self.classes, [_composed(os.path.basename(path)) for path, _ in self.samples])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        image = read_image(path, self.size, self.mode)
        return image if self.transform is None else self.transform(image), label

    def _add(self, folder: str, label: int, may_be_empty: bool) -> None:
        before = len(self.samples)
        for path in _files_under(folder):
            if os.path.splitext(path)[1].lower() in _SUFFIXES:
                self.samples.append((path, label))
            else:
                self.skipped.append(path)
        if len(self.samples) == before and not may_be_empty:
            raise FileNotFoundError(f"{folder} has no images; remove it, or keep its label by giving classes=.")


def _composed(name: str) -> str:
    """macOS decomposes accents in names, which would change their order."""
    return unicodedata.normalize("NFC", name)


def _listed(folder: FilePath) -> list[os.DirEntry[str]]:
    entries = [x for x in os.scandir(folder) if not x.name.startswith(".") and x.name not in ("__MACOSX", "@eaDir")]
    return sorted(entries, key=lambda entry: _composed(entry.name))


def _files_under(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # a link to a folder that it is in
        return
    for entry in _listed(folder):
        yield from _files_under(entry.path, (*above, real)) if entry.is_dir() else [entry.path]
