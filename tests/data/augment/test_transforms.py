import numpy as np
import pytest
from PIL import Image
from support.arrays import close

import tabane as tb
from tabane.data import Arrays, DataLoader, augment as A
from tabane.data.augment import draws
from tabane.data.augment.geometry import resized_crop

IMAGES = np.random.default_rng(0).integers(1, 256, (6, 3, 10, 12), np.uint8)
LABELS = np.arange(6)


def copies(count, image=IMAGES[0]):
    return np.broadcast_to(image, (count, *image.shape))


def boxes_of(masks):
    """The top, left, height and width of each mask, which must be a rectangle."""
    rows, columns = masks.any(2), masks.any(1)
    assert np.array_equal(masks, rows[:, :, None] & columns[:, None, :])
    return rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)


def through_pillow(image, change):
    return np.asarray(change(Image.fromarray(image.transpose(1, 2, 0)))).transpose(2, 0, 1).astype(int)


@pytest.mark.parametrize(("flip", "axis"), [(A.RandomHorizontalFlip, -1), (A.RandomVerticalFlip, -2)])
def test_a_flip_has_its_probability(flip, axis):
    found = flip(0.3)(copies(2000)).numpy()
    flipped, kept = ((found == x).all((1, 2, 3)) for x in (np.flip(IMAGES[0], axis), IMAGES[0]))
    assert (flipped | kept).all()
    assert flipped.mean() == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_crops_are_all_the_windows_of_the_padded_image(mode):
    fill = {"fill": 7} if mode == "constant" else {}
    found = A.RandomCrop((9, 13), (1, 2, 3, 0), padding_mode=mode, **fill)(copies(300)).numpy()
    padded = np.pad(IMAGES[0], ((0, 0), (2, 0), (1, 3)), mode, **({"constant_values": 7} if fill else {}))
    windows = {padded[:, i : i + 9, j : j + 13].tobytes() for i in range(4) for j in range(4)}
    assert {x.tobytes() for x in found} == windows


def test_a_small_image_is_padded_only_if_asked():
    found = A.RandomCrop(12, pad_if_needed=True)(copies(300)).numpy()
    assert set(boxes_of(found[:, 0] > 0)[0]) == {0, 1, 2}
    assert (found.sum((1, 2, 3)) == IMAGES[0].sum()).all()
    with pytest.raises(tb.ShapeError, match="pad_if_needed"):
        A.RandomCrop(12)(IMAGES)


@pytest.mark.parametrize("size", [(3, 4), (16, 15)])
def test_resizing_a_box_does_what_pillow_does(size, device):
    boxes = np.array([(i % 3, i % 2, 8 - i, 11 - i) for i in range(6)])
    box = draws.Box(*(tb.tensor(column).reshape(-1, 1, 1, 1) for column in boxes.T))
    found = resized_crop(tb.tensor(IMAGES), box, size, "bilinear", True).numpy()
    for ours, image, (top, left, height, width) in zip(found, IMAGES, boxes):
        cut = image[:, top : top + height, left : left + width]
        assert np.abs(ours - through_pillow(cut, lambda x: x.resize(size[::-1], Image.BILINEAR))).max() <= 1


def test_resized_crops_have_the_scale_and_ratio_asked_for():
    places = np.indices((40, 60)).astype(np.uint8)
    found = A.RandomResizedCrop(60, (0.1, 0.3), (1.5, 2), "nearest")(copies(300, places)).numpy().astype(int)
    height, width = (np.ptp(found, axis=(2, 3)) + 1).T
    area, ratio = height * width / 2400, width / height
    assert 0.09 < area.min() < 0.11 < 0.29 < area.max() < 0.32
    assert 1.4 < ratio.min() < 1.55 < 1.95 < ratio.max() < 2.15
    assert found.min((0, 2, 3)).tolist() == [0, 0] and found.max((0, 2, 3)).tolist() == [39, 59]


def test_where_no_box_fits_the_crop_is_the_largest_central_one():
    assert np.array_equal(A.RandomResizedCrop(10, (2, 3), (1, 1), "nearest")(IMAGES), IMAGES[..., 1:11])


def test_rotation_turns_anticlockwise_and_affine_clockwise():
    square = IMAGES[..., :10]
    assert np.array_equal(A.RandomRotation((90, 90))(square), np.rot90(square, 1, (2, 3)))
    assert np.array_equal(A.RandomAffine((90, 90))(square), np.rot90(square, -1, (2, 3)))


def test_an_affine_map_is_its_matrix():
    turn, (slope_x, slope_y), centre = np.radians(20), np.tan(np.radians([10, -7])), np.array([5, 4])
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    inverse = np.linalg.inv(1.3 * rotation @ [[1, 0], [-slope_y, 1]] @ [[1, -slope_x], [0, 1]])
    matrix = np.c_[inverse, centre - inverse @ centre].ravel()
    found = A.RandomAffine((20, 20), None, (1.3, 1.3), (10, 10, -7, -7), "bilinear", center=(5, 4))(IMAGES).numpy()
    expected = through_pillow(IMAGES[0], lambda x: x.transform(x.size, Image.AFFINE, matrix, Image.BILINEAR))
    assert np.abs(found[0] - expected)[:, 1:-1, 2:-2].max() <= 1  # Pillow does not blend the edge with the fill


def test_shifts_are_whole_pixels_up_to_a_share_of_each_side():
    dot = np.zeros((1, 10, 20), np.uint8)
    dot[0, 5, 10] = 255
    top, left, *_ = boxes_of(A.RandomAffine(0, (0.2, 0.1))(copies(500, dot)).numpy()[:, 0] == 255)
    assert (set(top), set(left)) == ({4, 5, 6}, set(range(6, 15)))


def test_cutout_hides_a_square_around_any_pixel():
    found = A.Cutout(5)(copies(2000)).numpy()
    assert ((found == 0) | (found == IMAGES[0])).all()
    rows, columns = (np.convolve(np.ones(size), np.ones(5), "same") / size for size in (10, 12))
    close((found[:, 0] == 0).mean(0), np.outer(rows, columns), 0.03)
    assert max(boxes_of(found[:, 0] == 0)[2]) == 5


def test_random_erasing_has_its_probability_scale_and_ratio():
    found = A.RandomErasing(0.7, (0.1, 0.2), (2, 3), (1, 2, 3))(np.zeros((600, 3, 40, 40), np.float32)).numpy()
    assert np.array_equal(found[:, 2], 3 * found[:, 0])
    _, _, height, width = (each[found.any((1, 2, 3))] for each in boxes_of(found[:, 0] == 1))
    assert len(height) / 600 == pytest.approx(0.7, abs=0.06)
    assert (height * width / 1600).mean() == pytest.approx(0.15, abs=0.01)
    assert 1.8 < (height / width).min() < (height / width).max() < 3.3


@pytest.mark.parametrize(("dtype", "mean", "std"), [(np.uint8, 128, 73.6), (np.float32, 0, 1)])
def test_random_erasing_can_write_noise(dtype, mean, std):
    found = A.RandomErasing(1, value="random")(np.zeros((300, 3, 10, 12), dtype)).numpy()
    assert [found[found != 0].mean(), found[found != 0].std()] == pytest.approx([mean, std], abs=0.05 * std)


@pytest.mark.parametrize("alpha", [0.001, 0.2, 1.0, 8.0])
def test_shares_have_the_dirichlet_distribution(alpha):
    found = draws.dirichlet(tb.zeros(20_000), alpha, 3).numpy()
    expected = np.random.default_rng(0).dirichlet([alpha] * 3, 20_000)
    for edge in (0.01, 0.1, 0.25, 0.4, 0.7, 0.99):
        close((found < edge).mean(0), (expected < edge).mean(0), 0.015)


def test_mixup_blends_images_as_it_blends_labels(device):
    images, labels = (x.numpy() for x in A.MixUp(num_classes=6)(IMAGES, LABELS))
    assert images.dtype == np.uint8 and len(set(labels.diagonal())) == 6
    close(labels.sum(1), np.ones(6))
    assert np.abs(images - np.einsum("ij,jchw->ichw", labels, IMAGES)).max() < 0.51


def test_mixups_share_has_the_variance_of_its_beta():
    labels = A.MixUp(alpha=0.4, num_classes=2)(np.zeros((4000, 1, 1, 1), np.uint8), np.arange(4000) % 2)[1].numpy()
    assert labels.var() == pytest.approx(1 / (4 * (2 * 0.4 + 1)), abs=0.005)


def test_cutmix_weighs_labels_by_the_pixels_that_it_pasted():
    owners = np.broadcast_to(np.arange(50, dtype=np.uint8)[:, None, None, None], (50, 3, 10, 12))
    images, labels = (x.numpy() for x in A.CutMix()(owners, np.eye(50)))
    close(labels, [np.bincount(image.ravel(), minlength=50) / image.size for image in images])
    assert len(set(zip(*boxes_of((images != owners)[:, 0])))) > 40


def test_conversions():
    mean, std = np.array([0.1, 0.2, 0.3]), np.array([0.5, 1, 2])
    found = A.Compose([A.ToDtype(tb.float32, scale=True), A.Normalize(mean, std)])(IMAGES)
    close(found, (IMAGES / 255 - mean[:, None, None]) / std[:, None, None])
    assert np.array_equal(A.ToDtype("uint8", scale=True)(IMAGES / 255), IMAGES)
    assert np.array_equal(A.ToDtype(tb.float32)(IMAGES), IMAGES)


def pipeline():
    return A.Compose([A.RandomCrop(10, 2), A.RandomHorizontalFlip(), A.RandomRotation(9), A.MixUp(num_classes=6)])


def test_a_batch_may_be_arguments_a_tuple_hidden_or_compiled():
    def seeded(call):
        tb.seed(3)
        return [x.numpy() for x in call()]

    transform = pipeline()
    with tb.device("reference"):
        expected = seeded(lambda: transform(IMAGES, LABELS))
        for call in (
            lambda: transform((IMAGES, LABELS)),
            lambda: transform(tb.batched(IMAGES), tb.batched(LABELS)),
            lambda: tb.compile(lambda x, y: transform(x, y))(IMAGES, LABELS),
        ):
            assert all(map(np.array_equal, seeded(call), expected))
        assert not np.array_equal(transform(IMAGES, LABELS)[0], expected[0])
        assert A.RandomCrop(4)(IMAGES[0]).shape == (3, 4, 4)
        assert A.RandomCrop(4)(IMAGES, LABELS, "names")[2] == "names"


def test_new_batches_compile_nothing():
    transform = pipeline()
    tb.eval(*transform(IMAGES, LABELS))
    with tb.profile() as profile:
        for count in (6, 5, 3):
            tb.eval(*transform(IMAGES[:count], LABELS[:count]))
    assert profile.compilations == 0


def test_a_loaders_noise_differs_by_example_and_epoch_and_not_by_workers():
    def epochs(workers):
        transform = A.Compose([A.RandomErasing(1, value="random"), A.AutoAugment("svhn")])
        loader = DataLoader(Arrays(copies(8), np.arange(8)), 4, num_workers=workers, transform=transform)
        return [image.tobytes() for _ in range(2) for images, _ in loader for image in images.numpy()]

    with tb.device("reference"):
        assert epochs(0) == epochs(2)
        assert len(set(epochs(1))) == 16


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: A.RandomHorizontalFlip(1.5), ValueError, "RandomHorizontalFlip's p"),
        (lambda: A.RandomHorizontalFlip()(IMAGES.transpose(0, 2, 3, 1)), tb.ShapeError, "channels first"),
        (lambda: A.RandomHorizontalFlip()(IMAGES[0, 0]), tb.ShapeError, r"got \(10, 12\)"),
        (lambda: A.RandomHorizontalFlip()(IMAGES.astype(int)), tb.DTypeError, "int64"),
        (lambda: A.RandomHorizontalFlip()({"image": IMAGES}), TypeError, "a dict"),
        (lambda: A.RandomHorizontalFlip()(IMAGES[:, 0], LABELS), tb.ShapeError, "their channel"),
        (lambda: A.RandomCrop(0), ValueError, "height"),
        (lambda: A.RandomCrop(8, -1), ValueError, "padding"),
        (lambda: A.RandomCrop(8, 10, padding_mode="reflect")(IMAGES), tb.ShapeError, "mirror 9"),
        (lambda: A.RandomCrop(8, 1, fill=(1, 2))(IMAGES), tb.ShapeError, "each channel"),
        (lambda: A.RandomResizedCrop(8, interpolation="bicubic"), ValueError, "bicubic"),
        (lambda: A.RandomResizedCrop(8, scale=(1, 0.5)), ValueError, "low <= high"),
        (lambda: A.RandomRotation(9, expand=True), ValueError, "expand"),
        (lambda: A.RandomAffine(9, scale=(0, 1)), ValueError, "above 0"),
        (lambda: A.RandomErasing(value="noise"), ValueError, "'random'"),
        (lambda: A.Normalize(0, 1)(IMAGES), tb.DTypeError, "ToDtype"),
        (lambda: A.MixUp()(IMAGES, LABELS), ValueError, "num_classes"),
        (lambda: A.MixUp(num_classes=6)(IMAGES), TypeError, "images and labels"),
        (lambda: A.MixUp(num_classes=5)(IMAGES, LABELS), IndexError, "5"),
        (lambda: A.CutMix(num_classes=6)(IMAGES, LABELS[:5]), tb.ShapeError, r"labels \(6,\)"),
        (lambda: A.Compose(A.Cutout(2)), TypeError, "list"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
