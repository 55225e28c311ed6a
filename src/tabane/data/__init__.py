"""Reading data, and cutting it into batches."""

from tabane.data.chat import ChatLines
from tabane.data.collation import default_collate
from tabane.data.datasets import Arrays, Dataset, Subset
from tabane.data.idx import read_idx
from tabane.data.images import ImageFolder, read_image
from tabane.data.line_datasets import JsonLines, TextLines
from tabane.data.lines import read_lines, read_records
from tabane.data.loader import DataLoader
from tabane.data.shards import Shards, ShardWriter
from tabane.data.text import Corpus, Vocabulary, read_text
from tabane.data.token_windows import TokenWindows
from tabane.data.windows import PADDING, Batch, padded

__all__ = [
    "PADDING",
    "Arrays",
    "Batch",
    "ChatLines",
    "Corpus",
    "DataLoader",
    "Dataset",
    "ImageFolder",
    "JsonLines",
    "ShardWriter",
    "Shards",
    "Subset",
    "TextLines",
    "TokenWindows",
    "Vocabulary",
    "default_collate",
    "padded",
    "read_idx",
    "read_image",
    "read_lines",
    "read_records",
    "read_text",
]
