"""Tiny models with random weights, which the peers build and save."""

import numpy as np
import pytest
import timm
import torch
from peers import TINY, from_timm, from_transformers, images, input_for, logits_of, shaken, tiny
from safetensors.numpy import load_file

import tabane as tb
from tabane import models
from tabane.nn import functional as F


def compare_and_differentiate(ours, theirs, x, agree):
    logits, expected = ours(x), logits_of(theirs, x)
    agree("logits", logits, expected)
    labels = np.random.default_rng(1).integers(logits.shape[-1], size=logits.shape[:-1])
    F.cross_entropy(logits, labels, axis=-1).backward()
    torch.nn.functional.cross_entropy(expected.flatten(0, -2), torch.from_numpy(labels).flatten()).backward()


@pytest.mark.parametrize("name", TINY)
def test_transformers(name, agree, tmp_path):
    theirs, x = tiny(name), input_for(name)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    ours = models.from_pretrained(tmp_path / "theirs")
    ours.load_state_dict(
        {key: w for path in tmp_path.glob("theirs/*.safetensors") for key, w in load_file(path).items()}
    )
    compare_and_differentiate(ours, theirs, x, agree)
    ours.save_pretrained(tmp_path / "ours", max_shard_bytes=20_000)
    agree("the peer's logits from our files", logits_of(from_transformers(tmp_path / "ours"), x), logits_of(theirs, x))

    # In memory, the two name and stack weights differently, so the gradients are compared as checkpoints.
    for parameter in ours.parameters():
        parameter.assign(parameter.grad)
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    ours.save_pretrained(tmp_path / "a")
    theirs.save_pretrained(tmp_path / "b")
    agree("gradients", *(load_file(tmp_path / side / "model.safetensors") for side in "ab"))


SMALL = {
    "resnet": (
        lambda: models.ResNet(models.ResNetConfig(5, depths=(2, 1, 1, 1))),
        lambda: timm.create_model("resnet18", num_classes=5, layers=(2, 1, 1, 1)),
    ),
    "bottleneck": (
        lambda: models.ResNet(models.ResNetConfig(5, depths=(2, 1, 1, 1), bottleneck=True)),
        lambda: timm.create_model("resnet50", num_classes=5, layers=(2, 1, 1, 1)),
    ),
    "efficientnet": (
        lambda: models.EfficientNet(models.EfficientNetConfig(5, width_scale=0.3, depth_scale=0.5)),
        lambda: timm.models.efficientnet._gen_efficientnet("efficientnet_b0", 0.3, 0.5, num_classes=5),
    ),
}


@pytest.mark.parametrize("name", SMALL)
@tb.default_dtype("float64")
def test_timm_in_training(name, agree):
    """In float32, rounding puts a ReLU's input on the other side of zero now and then, which changes gradients."""
    ours, theirs = (build() for build in SMALL[name])
    theirs.double()
    ours.load_state_dict({key: x.numpy() for key, x in shaken(theirs).state_dict().items()})
    compare_and_differentiate(ours, theirs, images(4, 64).astype(np.float64), agree)
    agree("gradients", *({key: x.grad for key, x in model.named_parameters()} for model in (ours, theirs)))
    agree("running statistics", dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.parametrize("name", ["resnet26", "efficientnet_b2"])
@torch.no_grad()
def test_timm_files(name, agree, tmp_path):
    theirs, x = timm.create_model(name, num_classes=5, in_chans=1, drop_path_rate=0.1), images(2, 64)[:, :1]
    shaken(theirs, 0.02).eval()
    timm.models._hub.save_for_hf(theirs, tmp_path / "theirs", safe_serialization=True)
    ours = models.from_pretrained(tmp_path / "theirs")
    agree("logits", ours(x), logits_of(theirs, x))
    ours.save_pretrained(tmp_path / "ours")
    agree("the peer's logits from our files", logits_of(from_timm(tmp_path / "ours"), x), logits_of(theirs, x))


@pytest.mark.parametrize("name", [*models.ResNet.presets, *models.EfficientNet.presets])
def test_presets_have_timms_keys_and_shapes(name):
    ours = (models.ResNet if name in models.ResNet.presets else models.EfficientNet).preset(name)
    with torch.device("meta"):
        theirs = timm.create_model(name)
    assert {key: x.shape for key, x in ours.state_dict().items()} == {
        key: x.shape for key, x in theirs.state_dict().items()
    }
