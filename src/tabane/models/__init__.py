"""Model architectures, one to a file, and text generation."""

from tabane.models.generation import generate
from tabane.models.gpt import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig", "generate"]
