"""The backbones, which pool an encounter's notes and can fuse them with the other modalities."""

from typing import override

import torch
from torch import Tensor, nn

from chartfuse.methods.networks.layers import (
    Backbone,
    Batch,
    MaskedTokens,
    NetworkConfig,
    NullKeyAttention,
    Projection,
    VariableEmbedding,
    concatenate_tokens,
    create_embedding,
)

_KERNEL_SIZES = (1, 3)
_LOAD_BALANCING_WEIGHT = 0.01


class DocumentPooling(Backbone):
    """The mean of the window embeddings."""

    needs_projection = True

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config.text)

    @override
    def forward(self, batch: Batch) -> Tensor:
        return MaskedTokens(batch["windows"], batch["window_mask"]).mean()


class WeightedPooling(DocumentPooling):
    """The scaled document vector, plus a softmax-weighted sum of the entity type vectors."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.document_weight = nn.Parameter(torch.ones(()))
        self.type_scores = nn.Parameter(torch.zeros(config.types))

    @override
    def forward(self, batch: Batch) -> Tensor:
        mask = batch["type_mask"]
        scores = self.type_scores[batch["type_ids"]].masked_fill(~mask, -1e9)
        entities = ((scores.softmax(1) * mask)[:, None] @ batch["types"])[:, 0]
        return self.document_weight * super().forward(batch) + entities


class GatedPooling(DocumentPooling):
    """An element-wise gate between the document vector and the mean entity type vector."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.gate = nn.Sequential(
            nn.Linear(2 * config.text, config.width),
            nn.GELU(),
            nn.Linear(config.width, config.text),
            nn.Sigmoid(),
        )

    @override
    def forward(self, batch: Batch) -> Tensor:
        document, mask = super().forward(batch), batch["type_mask"]
        entities = MaskedTokens(batch["types"], mask).mean()
        gate = self.gate(torch.cat([document, entities], 1)) * mask.any(1, keepdim=True)
        return torch.lerp(document, entities, gate)


class ConceptCnn(Backbone):
    """Concept embeddings, one-dimensional convolutions and max pooling."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(len(_KERNEL_SIZES) * config.width)
        self.concepts = create_embedding(config.concepts, config.width)
        self.filters = nn.ModuleList(
            nn.Conv1d(config.width, config.width, size, padding="same") for size in _KERNEL_SIZES
        )

    @override
    def forward(self, batch: Batch) -> Tensor:
        mask = (batch["concepts"] > 0)[:, None]
        embedded = self.concepts(batch["concepts"]).transpose(1, 2) * mask
        return torch.cat([(conv(embedded).relu() * mask).amax(2) for conv in self.filters], 1)


class _TextTokenEmbedding(nn.Module):
    """The pooled text vector, then a token for each window and, if `gated`, each entity type."""

    def __init__(self, config: NetworkConfig, gated: bool) -> None:
        super().__init__()
        self.vector = GatedPooling(config) if gated else DocumentPooling(config)
        self.project = Projection(config.text, config.width)
        self.types = create_embedding(config.types, config.width) if gated else None

    @override
    def forward(self, batch: Batch) -> MaskedTokens:
        mask = batch["window_mask"]
        sequences = [
            MaskedTokens(self.project(self.vector(batch)[:, None]), mask[:, :1]),
            MaskedTokens(self.project(batch["windows"]), mask),
        ]
        if self.types:
            tokens = self.project(batch["types"]) + self.types(batch["type_ids"])
            sequences.append(MaskedTokens(tokens, batch["type_mask"]))
        return concatenate_tokens(*sequences)


class ConcatenationFusion(Backbone):
    """The entity-gated text vector, concatenated with the pooled variables."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(2 * config.width)
        self.text = nn.Sequential(GatedPooling(config), Projection(config.text, config.width))
        self.variables = VariableEmbedding(config)

    @override
    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([self.text(batch), self.variables(batch).normalized_sum()], 1)


class DualAttentionFusion(Backbone):
    """Cross-attention from the text to the variables, and from the variables to the text.

    With `gated`, the text has entity tokens. With `sequential`, the variables attend to the result
    of the first attention layer instead of the original text.
    """

    def __init__(self, config: NetworkConfig, gated: bool, sequential: bool) -> None:
        super().__init__(2 * config.width)
        self._sequential = sequential
        self.text, self.variables = _TextTokenEmbedding(config, gated), VariableEmbedding(config)
        self.attention = nn.ModuleList(NullKeyAttention(config) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(2))
        for gain in (norm.get_parameter("weight") for norm in self.norms):
            nn.init.constant_(gain, 0.5)
        self.dropout = nn.Dropout(config.dropout)

    @override
    def forward(self, batch: Batch) -> Tensor:
        text, variables = self.text(batch), self.variables(batch)
        attended_text = self._apply_attention(0, text, variables)
        variables = self._apply_attention(1, variables, attended_text if self._sequential else text)
        return torch.cat([attended_text.tokens[:, 0], variables.normalized_sum()], 1)

    def _apply_attention(
        self, layer_index: int, queries: MaskedTokens, context: MaskedTokens
    ) -> MaskedTokens:
        attended = self.dropout(self.attention[layer_index](queries.tokens, context))
        return MaskedTokens(self.norms[layer_index](queries.tokens + attended), queries.mask)


class _ContextEmbedding(nn.Module):
    """The tokens of each modality except the notes."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.variables = VariableEmbedding(config)
        self.patches = Projection(config.image, config.width) if config.image else None

    @override
    def forward(self, batch: Batch) -> list[MaskedTokens]:
        images = (
            [MaskedTokens(self.patches(batch["patches"]), batch["patch_mask"])]
            if self.patches
            else []
        )
        return [self.variables(batch), *images]


class CrossAttentionFusion(Backbone):
    """Attention from the text vector to the other modalities' tokens, with a residual path."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config.width)
        self.text = nn.Sequential(DocumentPooling(config), Projection(config.text, config.width))
        self.others, self.attention = _ContextEmbedding(config), NullKeyAttention(config)

    @override
    def forward(self, batch: Batch) -> Tensor:
        text = self.text(batch)
        return self.attention(text[:, None], concatenate_tokens(*self.others(batch)))[:, 0] + text


class MixtureOfExperts(Backbone):
    """A sparse mixture of experts that routes each modality's vector to its `top_k` experts."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config.width)
        self._top_k = config.top_k
        self.text = nn.Sequential(DocumentPooling(config), Projection(config.text, config.width))
        self.others, self.gate = _ContextEmbedding(config), nn.Linear(config.width, config.experts)
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(config.width, config.width),
                nn.GELU(),
                nn.Linear(config.width, config.width),
            )
            for _ in range(config.experts)
        )

    @override
    def forward(self, batch: Batch) -> Tensor:
        variables, *images = context = self.others(batch)
        vectors = [
            self.text(batch),
            variables.normalized_sum(),
            *(image.mean() for image in images),
        ]
        masks = [batch["window_mask"], *(sequence.mask for sequence in context)]
        is_present = torch.stack([mask.any(1) for mask in masks], 1)
        routed, rows = torch.stack(vectors, 1)[is_present], is_present.nonzero()[:, 0]
        gates = self.gate(routed).softmax(1)
        assignments = torch.zeros_like(gates).scatter_(1, gates.topk(self._top_k).indices, 1)
        # This term is minimal when the load is uniform over the experts.
        load = (assignments.sum(0) * gates.sum(0)).sum() / (self._top_k * max(len(gates), 1) ** 2)
        self.penalty = _LOAD_BALANCING_WEIGHT * len(self.experts) * load
        fused = torch.zeros_like(vectors[0])
        for expert, weights, is_routed in zip(
            self.experts, gates.T, assignments.T.bool(), strict=True
        ):
            fused = fused.index_add(
                0, rows[is_routed], weights[is_routed, None] * expert(routed[is_routed])
            )
        return fused
