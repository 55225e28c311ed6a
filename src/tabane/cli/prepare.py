"""`tabane prepare`."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.live import Live
from rich.text import Text
from typer import Argument, Exit, Option

from tabane import models
from tabane.cli.encodings import as_text
from tabane.data import corpus
from tabane.data.corpus import Rules
from tabane.data.corpus.documents import Unit
from tabane.data.corpus.preparing import SAMPLE_BYTES, VOCAB_SIZE
from tabane.data.corpus.rules import OPTIONAL, Form
from tabane.data.corpus.tokenizing import FEWEST_TOKENS

_MUCH = 0.2  # of the text, if dropped, deserves a warning


def prepare(
    texts: Annotated[list[Path], Argument(metavar="TEXT...", help="UTF-8 text or JSON Lines, gzipped or not.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the shards, the tokenizer and the report.")],
    unit: Annotated[Unit, Option(help="What a document is. auto: a record in JSON Lines, or else the file.")] = "auto",
    field: Annotated[str, Option(help="The field that holds a record's text.")] = "text",
    normalization: Annotated[Form, Option(help="The Unicode form.")] = Rules.normalization,
    min_bytes: Annotated[int, Option(help="Drop shorter documents.")] = Rules.min_bytes,
    min_letters: Annotated[float, Option(help="Drop documents with a smaller share of letters.")] = Rules.min_letters,
    script: Annotated[
        list[str] | None, Option(help="Keep documents in this script, such as Latin, Thai or Japanese. Repeatable.")
    ] = None,
    min_script: Annotated[
        float | None,
        Option(help="The share of letters that must be in a --script.", show_default=str(Rules.min_script)),
    ] = None,
    max_repetition: Annotated[float, Option(help="Drop text that repeats more of itself.")] = Rules.max_repetition,
    similarity: Annotated[float, Option(help="Drop documents this like an earlier one.")] = Rules.similarity,
    keep: Annotated[
        list[str] | None, Option(metavar="REASON", help=f"Switch off one of {', '.join(OPTIONAL)}. Repeatable.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="A tokenizer.json, a folder, or a name on the Hub.", show_default="train one")
    ] = None,
    end_token: Annotated[str | None, Option(help="Follows each document.", show_default="the tokenizer's")] = None,
    vocab_size: Annotated[
        int | None, Option(min=FEWEST_TOKENS, help="The most tokens to learn.", show_default=str(VOCAB_SIZE))
    ] = None,
    sample_mib: Annotated[
        int | None, Option(min=1, help="MiB of text to learn them from.", show_default=str(SAMPLE_BYTES >> 20))
    ] = None,
    shard_mib: Annotated[int, Option(min=1, help="MiB in each shard.")] = 64,
    compress: Annotated[bool, Option("--compress", help="Compress the shards, for staging.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output in DIR.")] = False,
) -> None:
    """Clean a corpus, train or load a tokenizer, and write shards of tokens."""
    if min_script is not None and not script:
        raise ValueError("--min-script is the share of letters in a --script; name one, or leave it out.")
    rules = Rules(
        normalization=normalization,
        min_bytes=min_bytes,
        min_letters=min_letters,
        scripts=tuple(script or ()),
        min_script=Rules.min_script if min_script is None else min_script,
        max_repetition=max_repetition,
        similarity=similarity,
        keep=tuple(keep or ()),
    )
    is_named = tokenizer is not None and not Path(tokenizer).expanduser().is_file() and not tokenizer.endswith(".json")
    with _tidy_termination(), _status() as show:
        report = corpus.prepare(
            texts,
            out,
            rules,
            unit=unit,
            field=as_text(field),
            tokenizer=models.load_tokenizer(str(tokenizer)) if is_named else tokenizer,
            end_token=end_token and as_text(end_token),
            vocab_size=vocab_size,
            sample_bytes=sample_mib and sample_mib << 20,
            shard_size=shard_mib << 20,
            compress=compress,
            overwrite=overwrite,
            progress=show,
        )
    print(f"{report}\n\nWrote {report.tokens:,} tokens, from a vocabulary of {report.vocab_size:,}, to {str(out)!r}.")
    if (share := sum(x.bytes for x in report.dropped.values()) / report.read.bytes) > _MUCH:
        print(f"Note that {share:.0%} of the text was dropped. --keep REASON switches a reason off.")


@contextlib.contextmanager
def _status() -> Iterator[Callable[[str], None]]:
    """A line that says what is being done, on a terminal only."""
    console, line = Console(), Text()
    with Live(line, console=console, transient=True) if console.is_interactive else contextlib.nullcontext():
        yield lambda status: setattr(line, "plain", status)


@contextlib.contextmanager
def _tidy_termination() -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, so the draft is removed."""

    def stop(number: int, frame: object) -> None:
        raise Exit(128 + number)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
