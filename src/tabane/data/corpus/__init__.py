"""Cleaning a corpus of text, and writing it as shards of tokens."""

from tabane.data.corpus.prepared import Prepared, open_prepared
from tabane.data.corpus.preparing import prepare
from tabane.data.corpus.report import Report
from tabane.data.corpus.rules import Rules

__all__ = ["Prepared", "Report", "Rules", "open_prepared", "prepare"]
