"""The language models, under the names that `tabane train --model` takes."""

from tabane.models.gpt2 import GPT2
from tabane.models.jamba import Jamba
from tabane.models.language import LanguageModel
from tabane.models.llama import Llama
from tabane.models.lstm import LSTMLanguageModel
from tabane.models.mamba import Mamba
from tabane.models.mistral import Mistral
from tabane.models.mixtral import Mixtral
from tabane.models.transformer import Transformer

LANGUAGE_MODELS: dict[str, type[LanguageModel]] = {
    "gpt": GPT2,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "mamba": Mamba,
    "jamba": Jamba,
    "lstm": LSTMLanguageModel,
    "transformer": Transformer,
}
