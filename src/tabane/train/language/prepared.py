"""The output of `tabane prepare` as a language model's texts, in a folder or at a URL."""

from __future__ import annotations

from tabane.compiler.disk_cache import DiskCache
from tabane.data import Shards, TokenWindows
from tabane.data.corpus.prepared import KEY, REPORT
from tabane.data.lines import FilePath, decoded
from tabane.data.sources import Source
from tabane.models import Tokenizer
from tabane.train.language.own_tokenizer import OwnTokenizer
from tabane.train.language.texts import Examples, Texts, last_held_out

_MOST_HELD_OUT = 1 << 18  # tokens


class PreparedTexts(Texts):
    """Shards are staged in `cache`. Without one, only those that must be are staged, beside the cached kernels."""

    def __init__(self, location: str, cache: FilePath | None) -> None:
        self.name, source = location, Source(location)
        self._shards = Shards(location, cache or DiskCache("").folder.with_name("shards"))
        if cache is None and source.folder and not self._shards.manifest.compression:
            self._shards = Shards(location)
        match self._shards.metadata.get(KEY):
            case {"vocab_size": int(size), "files": [*names]} if "tokenizer.json" in names:
                files = {x: decoded(b"".join(source.chunks(x)), source.where(x)) for x in names if x != REPORT}
                self._tokenizer, self._vocabulary = OwnTokenizer(files=files), size
            case _:
                raise ValueError(f"the shards in {location} have no tokenizer; write them with `tabane prepare`.")

    def own_tokenizer(self) -> tuple[OwnTokenizer, int]:
        return self._tokenizer, self._vocabulary

    def examples(self, window: int, pretrained: Tokenizer | None) -> Examples:
        if pretrained is not None:
            ours, ids = self._tokenizer.build(self.name), range(self._vocabulary)
            if ours.decode(ids) != pretrained.decode(ids):
                raise ValueError(
                    f"{self.name} holds the tokens of another tokenizer than that of {pretrained.name}; "
                    f"prepare it again with --tokenizer {pretrained.name}."
                )
        windows, tokens = TokenWindows(self._shards, window), sum(x.rows for x in self._shards.manifest.shards)
        parts = last_held_out(windows, self.name, f"window of {window} tokens", max(_MOST_HELD_OUT // window, 1))
        # Staged shards are shuffled a few at a time, which is another order.
        identity = {"tokens": tokens, "sha256": self._shards.digest, "staging": bool(self._shards.blocks)}
        return Examples(*parts, identity, f"{tokens:,} tokens")
