"""An LSTM language model (Zaremba et al., 2014). Its context has no limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tabane import Tensor, nn
from tabane.ir.types import Shape
from tabane.models.cache import Pass, Remembering, Room
from tabane.models.language import LanguageConfig, LanguageModel
from tabane.models.sublayers import embedding


@dataclass(frozen=True, kw_only=True)
class LSTMConfig(LanguageConfig):
    tied: bool = False
    dropout: float = 0.0  # before and after each layer

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        return {"layers": max(sizes["layers"] // 4, 1), "width": 5 * sizes["width"] // 2}


class Recurrence(nn.LSTM, Remembering):
    recurrent = True

    def cache_shapes(self, room: Room) -> Sequence[Shape]:
        return [(room.rows, self.num_layers, self.hidden_size)] * 2

    def extend(self, x: Tensor, run: Pass) -> Tensor:
        if not run.cache:
            return self.forward(x.flatten(0, -3) if x.ndim > 3 else x)[0].reshape(x.shape)
        y, state = self.forward(x, tuple(part.swapaxes(0, 1).astype(x.dtype) for part in run.state(self)))
        run.replace(self, [part.swapaxes(0, 1) for part in state])
        return y


class LSTMLanguageModel(LanguageModel):
    config: LSTMConfig
    hub_type = "tabane_lstm"

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config)
        width, between = config.width, config.dropout if config.layers > 1 else 0.0
        self.embed_tokens = embedding(config.vocabulary, width, std=width**-0.5 if config.tied else 1.0)
        self.lstm = Recurrence(width, width, config.layers, batch_first=True, dropout=between)
        self.dropout = nn.Dropout(config.dropout)
        self._add_output_layer(self.embed_tokens, std=width**-0.5)

    def features(self, ids: Tensor, run: Pass) -> Tensor:
        x: Tensor = self.dropout(self.lstm.extend(self.dropout(self.embed_tokens(ids)), run))
        return x
