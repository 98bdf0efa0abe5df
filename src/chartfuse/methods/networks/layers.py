"""Layers that the networks share."""

from dataclasses import dataclass
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]
_TOKEN_BIAS_STD = 0.5
"""The initial scale of a token without its input. LayerNorm amplifies a smaller one into noise."""


@dataclass(frozen=True)
class NetworkConfig:
    """The sizes of a network's inputs and layers. An input that it lacks has size 0."""

    text: int = 0
    """The width of a text embedding."""
    types: int = 0
    """The number of entity types."""
    columns: int = 0
    """The number of structured feature columns."""
    image: int = 0
    """The width of an image patch embedding."""
    concepts: int = 0
    """The size of the concept vocabulary."""
    width: int = 64
    heads: int = 4
    dropout: float = 0.1
    experts: int = 4
    top_k: int = 2


class MaskedTokens(NamedTuple):
    """A padded batch of token sequences."""

    tokens: Tensor
    """Encounters by tokens by width."""
    mask: Tensor
    """Encounters by tokens: False for padding."""

    def mean(self) -> Tensor:
        """Return the mean token of each encounter, or zeros if it has none."""
        weights = self.mask / self.mask.sum(1, keepdim=True).clamp(min=1)
        return (weights[:, None] @ self.tokens)[:, 0]

    def normalized_sum(self) -> Tensor:
        """Return the sum over the square root of the count, whose scale is count-independent."""
        return self.mean() * self.mask.sum(1, keepdim=True).sqrt()


class Backbone(nn.Module):
    """A network that maps a `Batch` to `output_width` features for each encounter."""

    needs_projection = False
    """Whether the features are a frozen encoder's dimensions, which require a `Projection`."""

    def __init__(self, output_width: int) -> None:
        super().__init__()
        self.output_width = output_width
        self.penalty: Tensor | float = 0.0
        """The auxiliary loss of the latest batch."""


class Projection(nn.Linear):
    """A linear layer from an encoder's `input_width` to `output_width`, with scaled-down weights.

    Adam moves every weight by a similar step, so hundreds of unscaled inputs would be overfitted
    before a single variable had any effect. The gain equalizes their effective learning rates.
    """

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__(input_width, output_width)
        self.gain = input_width**-0.5
        nn.init.normal_(self.weight, std=0.01)
        nn.init.normal_(self.bias, std=_TOKEN_BIAS_STD)

    @override
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight * self.gain, self.bias)


def concatenate_tokens(*sequences: MaskedTokens) -> MaskedTokens:
    """Join `sequences` along the token axis."""
    return MaskedTokens(*(torch.cat(tensors, dim=1) for tensors in zip(*sequences, strict=True)))


def create_embedding(count: int, width: int, std: float = 0.1) -> nn.Embedding:
    """Return `count` vectors of size `width`, drawn with the standard deviation `std`."""
    embedding = nn.Embedding(count, width)
    nn.init.normal_(embedding.weight, std=std)
    return embedding


class VariableEmbedding(nn.Module):
    """A token for each variable: its own vector, plus its columns' vectors times their values."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.identity = create_embedding(config.columns + 1, config.width, _TOKEN_BIAS_STD)
        self.columns = create_embedding(config.columns + 1, config.width, 0.01)

    @override
    def forward(self, batch: Batch) -> MaskedTokens:
        ids = batch["variable_ids"]
        value_vectors = self.columns(batch["columns"]) * batch["values"][:, None]
        tokens = self.identity(ids).flatten(0, 1).index_add(0, batch["slots"], value_vectors)
        return MaskedTokens(tokens.unflatten(0, ids.shape), ids > 0)


class NullKeyAttention(nn.Module):
    """Multi-head attention from `queries` to `context`, plus one learned null key and value.

    The null key keeps the weight of a single context token dependent on the query, and prevents a
    division by zero when a modality is missing.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self._head_count = config.heads
        self.query = nn.Linear(config.width, config.width)
        self.key_value = nn.Linear(config.width, 2 * config.width)
        self.nothing = nn.Parameter(torch.zeros(1, 1, 2 * config.width))

    @override
    def forward(self, queries: Tensor, context: MaskedTokens) -> Tensor:
        null_key_value = self.nothing.expand(len(queries), 1, -1)
        keys_and_values = torch.cat([null_key_value, self.key_value(context.tokens)], 1)
        mask = nn.functional.pad(context.mask, (1, 0), value=True)[:, None, None]
        query, key, value = (
            tensor.unflatten(2, (self._head_count, -1)).transpose(1, 2)
            for tensor in (self.query(queries), *keys_and_values.chunk(2, dim=2))
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        return attended.transpose(1, 2).flatten(2)
