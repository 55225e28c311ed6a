"""Model architectures, one to a file, and text generation."""

from tabane.models.alexnet import AlexNet, AlexNetConfig
from tabane.models.efficientnet import EfficientNet, EfficientNetConfig
from tabane.models.generation import generate, stream
from tabane.models.gpt2 import GPT2, GPT2Config
from tabane.models.hub_fields import HubFields, UnsupportedError
from tabane.models.jamba import Jamba, JambaConfig
from tabane.models.language import LanguageConfig, LanguageModel
from tabane.models.language_models import LANGUAGE_MODELS
from tabane.models.lenet import LeNet, LeNetConfig
from tabane.models.llama import Llama, LlamaConfig
from tabane.models.lora import add_lora, merge_lora
from tabane.models.lora_files import load_lora, save_lora
from tabane.models.lstm import LSTMConfig, LSTMLanguageModel
from tabane.models.mamba import Mamba, MambaConfig
from tabane.models.mistral import Mistral, MistralConfig
from tabane.models.mixtral import Mixtral, MixtralConfig
from tabane.models.model import Model
from tabane.models.pretrained import from_pretrained
from tabane.models.resnet import ResNet, ResNetConfig
from tabane.models.rope import Rope
from tabane.models.tokenizer import Tokenizer, load_tokenizer
from tabane.models.transformer import Transformer, TransformerConfig
from tabane.models.vit import ViT, ViTConfig

__all__ = [
    "GPT2",
    "LANGUAGE_MODELS",
    "AlexNet",
    "AlexNetConfig",
    "EfficientNet",
    "EfficientNetConfig",
    "GPT2Config",
    "HubFields",
    "Jamba",
    "JambaConfig",
    "LSTMConfig",
    "LSTMLanguageModel",
    "LanguageConfig",
    "LanguageModel",
    "LeNet",
    "LeNetConfig",
    "Llama",
    "LlamaConfig",
    "Mamba",
    "MambaConfig",
    "Mistral",
    "MistralConfig",
    "Mixtral",
    "MixtralConfig",
    "Model",
    "ResNet",
    "ResNetConfig",
    "Rope",
    "Tokenizer",
    "Transformer",
    "TransformerConfig",
    "UnsupportedError",
    "ViT",
    "ViTConfig",
    "add_lora",
    "from_pretrained",
    "generate",
    "load_lora",
    "load_tokenizer",
    "merge_lora",
    "save_lora",
    "stream",
]
