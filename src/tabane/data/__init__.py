"""Reading data, and cutting it into batches."""

from tabane.data.text import Corpus, Vocabulary, read_text
from tabane.data.windows import PADDING, Batch, all_windows, random_windows

__all__ = ["PADDING", "Batch", "Corpus", "Vocabulary", "all_windows", "random_windows", "read_text"]
