import math

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from support.arrays import close

import tabane as tb
from tabane.data.augment.arguments import Sampling
from tabane.data.augment.operations import OPERATIONS

IMAGES = np.random.default_rng(0).integers(30, 240, (3, 3, 26, 30), np.uint8)
MAGNITUDES, SIGNS = np.array([0.23, 0.71, 1.0]), np.array([1.0, -1.0, 1.0])
FILL = (10, 20, 200)
NEAREST, BILINEAR = Sampling("nearest", tuple(map(float, FILL))), Sampling("bilinear", (0.0,))


def moved(image, *matrix):
    return image.transform(image.size, Image.AFFINE, matrix, Image.NEAREST, fillcolor=FILL)


# Each takes an image, the magnitude, and the magnitude with its sign.
PILLOW = {
    "ShearX": lambda image, m, s: moved(image, 1, 0.3 * s, 0, 0, 1, 0),
    "ShearY": lambda image, m, s: moved(image, 1, 0, 0, 0.3 * s, 1, 0),
    "TranslateX": lambda image, m, s: moved(image, 1, 0, -s * image.width * 150 / 331, 0, 1, 0),
    "TranslateY": lambda image, m, s: moved(image, 1, 0, 0, 0, 1, -s * image.height * 150 / 331),
    "Rotate": lambda image, m, s: image.rotate(30 * s, fillcolor=FILL),
    "Brightness": lambda image, m, s: ImageEnhance.Brightness(image).enhance(1 + 0.9 * s),
    "Color": lambda image, m, s: ImageEnhance.Color(image).enhance(1 + 0.9 * s),
    "Contrast": lambda image, m, s: ImageEnhance.Contrast(image).enhance(1 + 0.9 * s),
    "Sharpness": lambda image, m, s: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * s),
    "Posterize": lambda image, m, s: ImageOps.posterize(image, round(8 - 4 * m)),
    "Solarize": lambda image, m, s: ImageOps.solarize(image, math.ceil(255 * (1 - m))),
    "AutoContrast": lambda image, m, s: ImageOps.autocontrast(image),
    "Equalize": lambda image, m, s: ImageOps.equalize(image),
    "Invert": lambda image, m, s: ImageOps.invert(image),
}
GEOMETRIC = ["ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"]
BLENDS = ["Brightness", "Color", "Contrast", "Sharpness"]


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_does_what_pillow_does(name, device):
    found = OPERATIONS[name](IMAGES, MAGNITUDES, SIGNS, NEAREST).numpy()
    assert found.dtype == np.uint8
    for ours, image, m, sign in zip(found, IMAGES, MAGNITUDES, SIGNS):
        theirs = np.asarray(PILLOW[name](Image.fromarray(image.transpose(1, 2, 0)), m, m * sign)).transpose(2, 0, 1)
        errors = np.abs(ours.astype(int) - theirs)
        if name in GEOMETRIC:  # a point halfway between two pixels may go to either
            assert (errors > 0).mean() < 0.002
        else:  # Pillow truncates where this rounds
            assert errors.max() <= (1 if name in (*BLENDS, "AutoContrast") else 0)


@pytest.mark.parametrize("name", OPERATIONS)
def test_floats_from_0_to_1_give_what_bytes_give(name):
    with tb.device("reference"):
        as_bytes = OPERATIONS[name](IMAGES, MAGNITUDES, SIGNS, BILINEAR).numpy()
        as_floats = OPERATIONS[name](IMAGES / 255, MAGNITUDES, SIGNS, BILINEAR).numpy()
        assert OPERATIONS[name](tb.tensor(IMAGES / 255, tb.bfloat16), MAGNITUDES, SIGNS, BILINEAR).dtype == tb.bfloat16
    assert np.abs(as_floats * 255 - as_bytes).max() < 0.51


@pytest.mark.parametrize("name", ["AutoContrast", "Equalize", "Contrast", "Color", "Sharpness"])
def test_a_flat_gray_image_stays_as_it_is(name):
    with tb.device("reference"):
        for size in (2, 20):
            flat = np.full((3, 1, size, size), 77, np.uint8)
            assert (OPERATIONS[name](flat, MAGNITUDES, SIGNS, NEAREST).numpy() == 77).all()


def test_autocast_does_not_round_the_histogram():
    expected = OPERATIONS["Equalize"](IMAGES // 64, MAGNITUDES, SIGNS, NEAREST).numpy()
    with tb.autocast():
        assert np.array_equal(OPERATIONS["Equalize"](IMAGES // 64, MAGNITUDES, SIGNS, NEAREST), expected)


@pytest.mark.parametrize("name", GEOMETRIC + BLENDS)
def test_the_gradient_of_a_magnitude_is_the_finite_difference(name):
    weights = np.random.default_rng(1).normal(size=IMAGES.shape)

    def totals(magnitudes):
        return (OPERATIONS[name](IMAGES / 255, magnitudes, SIGNS, BILINEAR) * weights).sum((1, 2, 3))

    with tb.device("reference"), tb.default_dtype(tb.float64):
        at = tb.tensor([0.2137, 0.5519, 0.8713])
        close(tb.grad(lambda m: totals(m).sum())(at), (totals(at + 1e-8) - totals(at - 1e-8)) / 2e-8, 1e-4)


@pytest.mark.parametrize(("name", "low", "high"), [("Solarize", 0.2, 0.4), ("Posterize", 0.5, 1.0)])
def test_a_straight_through_gradient_follows_the_steps_and_changes_no_value(name, low, high):
    def mean(magnitude):
        return OPERATIONS[name](IMAGES / 255, magnitude, 1.0, BILINEAR).mean()

    with tb.device("reference"):
        middle = tb.tensor((low + high) / 2)
        value, slope = tb.value_and_grad(mean)(middle)
        close(value, mean(middle))
        assert slope.item() == pytest.approx((mean(high) - mean(low)).item() / (high - low), rel=0.3)


@pytest.mark.parametrize("name", ["Equalize", "Posterize"])
def test_gradients_reach_the_images_through_a_table(name):
    with tb.device("reference"):
        slopes = tb.grad(lambda x: OPERATIONS[name](x, MAGNITUDES, SIGNS, BILINEAR).sum())(tb.tensor(IMAGES / 255))
    close(slopes, np.ones(IMAGES.shape))
