"""Methods that train a small neural network on frozen features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Self, override

import numpy as np
import torch
from pydantic import Field, model_validator

from chartfuse.engines.pytorch.devices import select_device
from chartfuse.features.matrices import Matrix
from chartfuse.features.union import FeatureUnion, create_token_union
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads import lasso
from chartfuse.methods.heads.base import select_validation_rows
from chartfuse.methods.learner import FitResult, Inputs, Prediction, State
from chartfuse.methods.learners.feature_learner import (
    FeatureLearner,
    FeatureSettings,
    FittedFeatures,
    list_unused_feature_keys,
)
from chartfuse.methods.networks import backbones
from chartfuse.methods.networks.layers import Backbone, NetworkConfig
from chartfuse.methods.networks.output import PredictionNetwork
from chartfuse.outcomes.registry import get_objectives, get_outcome
from chartfuse.training import loop

_INFERENCE_BATCH_SIZE = 128
_EARLY_STOPPING_STEPS = 250


class _Architecture(NamedTuple):
    build_body: Callable[[NetworkConfig], Backbone]
    extractor_names: tuple[str, ...]
    size_keys: tuple[str, ...] = ("width",)
    """Those of `_OPTIONAL_SIZE_KEYS` that the body reads."""


_OPTIONAL_SIZE_KEYS = {"width", "heads", "experts", "top_k"}
_ENTITY_EXTRACTORS, _ALL_EXTRACTORS = ("entities", "variables"), ("text", "variables", "image")
_ATTENTION_KEYS = ("width", "heads")
_ARCHITECTURES = {
    "weighted": _Architecture(backbones.WeightedPooling, ("entities",), ()),
    "gated": _Architecture(backbones.GatedPooling, ("entities",)),
    "concept-cnn": _Architecture(backbones.ConceptCnn, ("concepts",)),
    "gated-join": _Architecture(backbones.ConcatenationFusion, _ENTITY_EXTRACTORS),
    "dual": _Architecture(
        partial(backbones.DualAttentionFusion, gated=False, sequential=True),
        ("text", "variables"),
        _ATTENTION_KEYS,
    ),
    "parallel": _Architecture(
        partial(backbones.DualAttentionFusion, gated=True, sequential=False),
        _ENTITY_EXTRACTORS,
        _ATTENTION_KEYS,
    ),
    "sequential": _Architecture(
        partial(backbones.DualAttentionFusion, gated=True, sequential=True),
        _ENTITY_EXTRACTORS,
        _ATTENTION_KEYS,
    ),
    "cross-attention": _Architecture(
        backbones.CrossAttentionFusion, _ALL_EXTRACTORS, _ATTENTION_KEYS
    ),
    "experts": _Architecture(
        backbones.MixtureOfExperts, _ALL_EXTRACTORS, ("width", "experts", "top_k")
    ),
}


class NeuralSettings(FeatureSettings):
    """The settings of `NeuralLearner`."""

    network: Literal[tuple(_ARCHITECTURES)]  # type: ignore[valid-type]
    """The method trains this architecture."""
    width: int = Field(default=64, ge=1, le=4096)
    """Each token inside the network has this many dimensions."""
    heads: int = Field(default=4, ge=1)
    """Each attention layer has this many heads."""
    hidden: int = Field(default=128, ge=0, le=16_384)
    """The layer before the output layer has this many units. With 0 it is omitted."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """Each training step drops this fraction of the units."""
    experts: int = Field(default=4, ge=1, le=256)
    """The mixture of experts has this many experts."""
    top_k: int = Field(default=2, ge=1)
    """Each modality is routed to this many experts."""
    learning_rate: float = Field(default=2e-3, gt=0)
    """This is the peak learning rate of AdamW."""
    epochs: int = Field(default=60, ge=1)
    """Training runs for at most this many epochs, and stops when the held-out loss levels off."""
    batch_size: int | None = Field(default=None, ge=1)
    """Each training step uses this many encounters. The default grows with the cohort, from 16 to
    256."""

    @override
    def list_ignored_keys(self) -> set[str]:
        architecture = _ARCHITECTURES[self.network]
        size_keys = _OPTIONAL_SIZE_KEYS.difference(architecture.size_keys)
        return size_keys | list_unused_feature_keys(architecture.extractor_names)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        size_keys = _ARCHITECTURES[self.network].size_keys
        if "heads" in size_keys and self.width % self.heads:
            raise ValueError("width must be a multiple of heads.")
        if "experts" in size_keys and self.top_k > self.experts:
            raise ValueError("top_k cannot be more than experts.")
        return self


@dataclass(frozen=True)
class FittedNetwork(FittedFeatures):
    """The fitted state of `NeuralLearner`."""

    network: PredictionNetwork


class NeuralLearner(FeatureLearner[FittedNetwork]):
    """Trains the architecture `settings.network`, with early stopping on the first inner fold."""

    Settings = NeuralSettings

    @override
    def create_features(self) -> FeatureUnion:
        settings = self.settings
        names = _ARCHITECTURES[settings.network].extractor_names
        return create_token_union(names, self.task.language, settings, settings.selected_names)

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedNetwork]:
        settings, is_held_out = self.settings, select_validation_rows(targets, self.seed)
        features = self.create_features().fit(inputs, targets.patients)
        if settings.selected is True and "variables" in features.names:
            (matrix,) = features.select(["variables"]).transform(inputs)
            features = features.select_structured_columns(
                self._select_columns(matrix, targets, ~is_held_out)
            )
        fitted = self._build_network(features, targets.labels)
        fitted.network.initialize_bias(targets.y[~is_held_out])
        batch_size = settings.batch_size or int(np.clip(len(targets) // 48, 16, 256))
        # An interaction between two modalities is learned only after a plateau of the loss.
        plateau_checks = max(5, _EARLY_STOPPING_STEPS * batch_size // len(targets))
        scores = loop.train_network(
            fitted.network,
            _create_forward(fitted, inputs),
            get_objectives(targets.labels),
            targets.y,
            is_held_out,
            loop.TrainingSchedule(
                settings.learning_rate, batch_size, settings.epochs, patience=plateau_checks
            ),
            self.seed,
            penalty=lambda: torch.as_tensor(fitted.network.body.penalty),
            row_weights=targets.get_training_weights(),
        )
        return FitResult(fitted, scores, features.describe())

    @override
    def predict(
        self, fitted: FittedNetwork, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        forward, row_count = _create_forward(fitted, inputs), len(next(iter(inputs.values())))
        return Prediction(
            loop.predict_rows(
                fitted.network, forward, get_objectives(labels), row_count, _INFERENCE_BATCH_SIZE
            )
        )

    @override
    def to_state(self, fitted: FittedNetwork) -> State:
        return {
            "sources": fitted.features.to_stored(),
            "weights": loop.get_trained_weights(fitted.network),
        }

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedNetwork:
        fitted = self._build_network(self.create_features().restore(state["sources"]), labels)
        loop.load_trained_weights(fitted.network, state["weights"])
        return fitted

    def _select_columns(
        self, matrix: Matrix, targets: Targets, is_training: np.ndarray
    ) -> np.ndarray:
        """Return the mask of the columns of `matrix` that LASSO selects for at least one label."""
        weights, masks = targets.get_training_weights(), []
        for index, outcome in enumerate(map(get_outcome, targets.labels)):
            rows = targets.is_known[:, index] & is_training
            responses = outcome.compute_selection_responses(targets.y[rows, index])
            masks.append(
                lasso.select_columns(matrix[rows], responses, self.seed, weights[rows, index])
            )
        return np.any(masks, axis=0)

    def _build_network(self, features: FeatureUnion, labels: tuple[Label, ...]) -> FittedNetwork:
        settings = self.settings
        sizes = settings.model_dump(include={"dropout", *_OPTIONAL_SIZE_KEYS})
        with loop.use_seed(self.seed):
            config = NetworkConfig(**sizes, **features.get_token_sizes())
            body = _ARCHITECTURES[settings.network].build_body(config)
            network = PredictionNetwork(
                body, get_objectives(labels), settings.hidden, settings.dropout
            )
        return FittedNetwork(features, network.to(select_device()))


def _create_forward(fitted: FittedNetwork, inputs: Inputs) -> loop.Forward:
    """Return a function that applies the network of `fitted` to some rows of `inputs`."""
    device, make_batch = select_device(), fitted.features.create_batch_function(inputs)
    return lambda rows: fitted.network(
        {name: torch.as_tensor(array, device=device) for name, array in make_batch(rows).items()}
    )
