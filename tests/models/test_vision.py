import dataclasses
import json

import numpy as np
import pytest

import tabane as tb
from tabane import models, nn, optim
from tabane.nn import functional as F

RESNET = models.ResNetConfig(2, 1, depths=(1, 1), width=4, small_images=True)
VIT = models.ViTConfig(2, 1, image_size=8, patch_size=4, layers=1, heads=2, width=16, hidden=16)
TINY = {
    "lenet": (models.LeNet, models.LeNetConfig(2, image_size=12), 12),
    "alexnet": (models.AlexNet, models.AlexNetConfig(2, 1, (4, 8, 8, 8, 8), hidden=32, dropout=0.1), 63),
    "resnet": (models.ResNet, RESNET, 8),
    "bottleneck": (models.ResNet, dataclasses.replace(RESNET, bottleneck=True, small_images=False), 16),
    "efficientnet": (models.EfficientNet, models.EfficientNetConfig(2, 1, 0.1, 0.1, stochastic_depth=0.1), 16),
    "vit": (models.ViT, VIT, 8),
}


def stripes(count, size, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    lying = np.broadcast_to(np.arange(size) // 2 % 2 * 2.0 - 1, (size, size))
    images = np.where(labels[:, None, None], lying, lying.T) + rng.normal(0, 0.3, (count, size, size))
    return images[:, None].astype(np.float32), labels


@pytest.mark.parametrize("name", TINY)
def test_it_learns_and_comes_back_from_disk(name, tmp_path):
    cls, config, size = TINY[name]
    model = cls(config)
    optimizer = optim.Adam(model.parameters(), lr=0.005)
    for step in range(50):
        images, labels = stripes(8, size, step)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, labels = stripes(8, size, 100)
    with tb.no_grad():
        logits = model.eval()(images).numpy()
        assert logits.argmax(1).tolist() == labels.tolist()
        model.save_pretrained(tmp_path)
        loaded = models.from_pretrained(tmp_path)
        assert loaded.config == config
        np.testing.assert_array_equal(loaded(images).numpy(), logits)


@pytest.mark.parametrize("name", TINY)
def test_the_batch_axis_may_be_absent_or_hidden(name):
    cls, config, size = TINY[name]
    with tb.device("reference"):
        model, (images, _) = cls(config).eval(), stripes(3, size)
        logits = model(images).numpy()
        np.testing.assert_allclose(model(images[1]).numpy(), logits[1], atol=1e-5)
        np.testing.assert_allclose(model(tb.batched(images)).numpy(), logits, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: models.LeNet(models.LeNetConfig()), 61_706),
        (lambda: models.AlexNet(models.AlexNetConfig()), 61_100_840),
        (lambda: models.ResNet.preset("resnet18"), 11_689_512),
        (lambda: models.ResNet.preset("resnet50"), 25_557_032),
        (lambda: models.EfficientNet.preset("efficientnet_b0"), 5_288_548),
        (lambda: models.EfficientNet.preset("efficientnet_b3"), 12_233_232),
        (lambda: models.ViT(models.ViTConfig()), 86_567_656),
    ],
)
def test_sizes_are_the_published_ones(build, count):
    assert sum(parameter.size for parameter in build().parameters()) == count


@pytest.mark.parametrize("name", TINY)
def test_single_images_train_alike_with_and_without_automatic_batching(name):
    cls, config, size = TINY[name]
    images, labels = stripes(3, 64 if name == "efficientnet" else size)  # batch norm needs several pixels to the end
    found = []
    for automatic in (True, False):
        tb.seed(0)
        with tb.device("reference"), tb.autobatch(automatic), tb.default_dtype("float64"):
            model = cls(config)
            tb.stack([F.cross_entropy(model(x), label) for x, label in zip(images, labels)]).sum().backward()
            results = [*(x.grad for x in model.parameters()), *(x.detach() for x in model.buffers())]
            tb.eval(results)
            found.append(np.concatenate([x.numpy().ravel() for x in results]))
    np.testing.assert_allclose(*found, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, images: model(images),
        lambda model, images: model(tb.batched(images)),
        lambda model, images: tb.stack([model(image) for image in images]),
        lambda model, images: model(tb.batched(images[None])).unbatched()[0],
    ],
    ids=["stacked", "hidden", "single", "both"],
)
def test_stochastic_depth_drops_whole_images_and_only_in_training(run):
    with tb.device("reference"):
        model = models.ResNet(dataclasses.replace(RESNET, stochastic_depth=0.5))
        nn.init.ones_(model.layer2[0].bn2.weight)
        images = np.repeat(stripes(1, 8)[0], 16, axis=0)
        assert len(np.unique(run(model, images).numpy().round(4), axis=0)) == 2
        assert len(np.unique(run(model.eval(), images).numpy().round(4), axis=0)) == 1


def test_arrays_go_to_the_models_device():
    model = models.ViT(VIT).to("reference")
    assert model(stripes(1, 8)[0]).device == model.classifier.weight.device


def test_a_preset_is_saved_in_timms_form(tmp_path):
    model = models.EfficientNet.preset("efficientnet_b0", classes=3, channels=1, stochastic_depth=0.2)
    model.load_state_dict({key: np.zeros(x.shape) for key, x in model.state_dict().items()})
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == {
        "architecture": "efficientnet_b0",
        "num_classes": 3,
        "model_args": {"in_chans": 1, "drop_path_rate": 0.2},
        "pretrained_cfg": {},
    }
    assert models.from_pretrained(tmp_path).config == model.config


def test_a_new_output_layer_is_saved_without_the_old_labels(tmp_path):
    models.ViT(VIT).save_pretrained(tmp_path)
    models.from_pretrained(tmp_path).reset_classifier(5).save_pretrained(tmp_path)
    assert models.from_pretrained(tmp_path)(stripes(1, 8)[0]).shape == (1, 5)


def test_bad_input_is_refused():
    model = models.ViT(VIT)
    with pytest.raises(tb.ShapeError, match=r"\(8, 8, 1\).*channels come last"):
        model(np.zeros((8, 8, 1)))
    with pytest.raises(tb.ShapeError, match="8 by 8"):
        model(np.zeros((1, 12, 12)))
    with pytest.raises(tb.DTypeError, match="uint8"):
        model(np.zeros((1, 8, 8), np.uint8))
    with pytest.raises(tb.ShapeError, match="63"):
        models.AlexNet(TINY["alexnet"][1])(np.zeros((1, 32, 32)))
    with pytest.raises(ValueError, match="positive depths"):
        models.ResNetConfig(depths=(2, 0))
    with pytest.raises(ValueError, match="dropout"):
        models.ViTConfig(dropout=1.5)
    with pytest.raises(ValueError, match=r"resnet19.*resnet18"):
        models.ResNet.preset("resnet19")
