"""Model architectures, one to a file, and text generation."""

from tabane.models.alexnet import AlexNet, AlexNetConfig
from tabane.models.efficientnet import EfficientNet, EfficientNetConfig
from tabane.models.generation import generate
from tabane.models.gpt import GPT, GPTConfig
from tabane.models.hub_fields import HubFields, UnsupportedError
from tabane.models.lenet import LeNet, LeNetConfig
from tabane.models.model import Model
from tabane.models.pretrained import from_pretrained
from tabane.models.resnet import ResNet, ResNetConfig
from tabane.models.tokenizer import Tokenizer, load_tokenizer
from tabane.models.vit import ViT, ViTConfig

__all__ = [
    "GPT",
    "AlexNet",
    "AlexNetConfig",
    "EfficientNet",
    "EfficientNetConfig",
    "GPTConfig",
    "HubFields",
    "LeNet",
    "LeNetConfig",
    "Model",
    "ResNet",
    "ResNetConfig",
    "Tokenizer",
    "UnsupportedError",
    "ViT",
    "ViTConfig",
    "from_pretrained",
    "generate",
    "load_tokenizer",
]
