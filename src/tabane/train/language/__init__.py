"""Training a language model, as `tabane train` does."""

from tabane.train.language.origin import Preset, Pretrained
from tabane.train.language.recipe import Recipe
from tabane.train.language.sources import open_texts
from tabane.train.language.trainer import LanguageTrainer, load_trained

__all__ = ["LanguageTrainer", "Preset", "Pretrained", "Recipe", "load_trained", "open_texts"]
