"""The head of `auto`: a blend of linear models on each modality and on all, and boosted trees."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, override

import numpy as np
from scipy import sparse

from chartfuse.features.matrices import Matrix
from chartfuse.methods.heads.base import FittedHead, Head, TrainingSet
from chartfuse.methods.heads.boosted import BoostedHead
from chartfuse.methods.heads.linear import LinearHead
from chartfuse.methods.heads.stacking import BlendHead
from chartfuse.outcomes.base import Outcome

_TEXT_VECTOR_BLOCKS = ("words", "document", "entities-average")
_MAX_NGRAM_ENTRIES = 12_000_000
"""With more non-zero entries, the n-grams are in one regression instead of three."""
_MAX_FLEXIBLE_ROWS = 20_000
"""With more rows, no member fits `Objective.flexible_objective`, which doubles its time."""
_MIN_RAMPS_TO_RANK = 300
"""With this many ramps, most structured columns are noise, and their penalties differ."""
_PRIOR_MIDPOINT_EVENTS = 100
"""With this many events, the prior is halfway between the joint regression and `_FULL_PRIOR`."""
_FULL_PRIOR = {"joint": 0.35, "contrasts": 0.15, "trees": 0.1, "extra trees": 0.1, "stack": 0.3}


class _Member(NamedTuple):
    head: Head
    inputs: tuple[str, ...]
    """The names of blocks, and of earlier members whose raw scores are further features."""

    def get_blocks(
        self, blocks: Mapping[str, Matrix], predictions: Mapping[str, np.ndarray], outcome: Outcome
    ) -> list[Matrix]:
        objective = outcome.objective
        return [
            blocks[name]
            if name in blocks
            else objective.compress_scores(objective.apply_link(predictions[name])).astype(
                np.float32
            )
            for name in self.inputs
        ]


@dataclass(frozen=True)
class AutoHead(Head):
    """Chooses its members by `block_names`, the names of the blocks. `seed` is LightGBM's."""

    block_names: Sequence[str]
    seed: int
    ramp_count: int = 0
    """The last columns of the structured block are this many ramps, which trees do not need."""

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        blocks = dict(zip(self.block_names, data.blocks, strict=True))
        has_many_ngrams = "ngrams" in blocks and blocks["ngrams"].size > _MAX_NGRAM_ENTRIES
        is_flexible = len(data.y) <= _MAX_FLEXIBLE_ROWS
        members, fitted_members = self._create_members(has_many_ngrams, is_flexible), {}
        predictions: dict[str, np.ndarray] = {}

        def fit_member(name: str) -> tuple[FittedHead, np.ndarray]:
            inputs = members[name].get_blocks(blocks, predictions, data.outcome)
            member_data = replace(data, blocks=inputs)
            scales = self._compute_scales(name, members[name], member_data)
            return members[name].head.fit(replace(member_data, column_scales=scales))

        # A sparse product uses one core and releases the GIL, whereas LightGBM uses all cores.
        linear = [name for name, member in members.items() if isinstance(member.head, LinearHead)]
        with ThreadPoolExecutor() as pool:
            linear_results = dict(zip(linear, pool.map(fit_member, linear), strict=True))
        for name in members:
            fitted_members[name], predictions[name] = linear_results.get(name) or fit_member(name)
        prior = _compute_prior(list(members), data.outcome.count_events(data.y))
        blend, out_of_fold = BlendHead(prior).fit(replace(data, blocks=[*predictions.values()]))
        return {"members": fitted_members, "frugal": has_many_ngrams, "blend": blend}, out_of_fold

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome) -> np.ndarray:
        named_blocks = dict(zip(self.block_names, blocks, strict=True))
        predictions: dict[str, np.ndarray] = {}
        for name, member in self._create_members(fitted["frugal"]).items():
            inputs = member.get_blocks(named_blocks, predictions, outcome)
            predictions[name] = member.head.predict(fitted["members"][name], inputs, outcome)
        return BlendHead().predict(fitted["blend"], [*predictions.values()], outcome)

    @override
    def compute_effects(
        self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome, output_index: int
    ) -> np.ndarray:
        """Sum the effects of the linear members, by their blend weights. Trees are omitted."""
        named_blocks = dict(zip(self.block_names, blocks, strict=True))
        totals = {name: np.zeros(block.shape[1]) for name, block in named_blocks.items()}
        members = self._create_members(fitted["frugal"]).items()
        for (name, member), weight in zip(members, fitted["blend"]["weights"], strict=True):
            if isinstance(member.head, LinearHead):
                inputs = member.get_blocks(named_blocks, {}, outcome)
                parameters = fitted["members"][name]
                effects = member.head.compute_effects(parameters, inputs, outcome, output_index)
                by_block = np.split(effects, np.cumsum([block.shape[1] for block in inputs])[:-1])
                for block_name, block_effects in zip(member.inputs, by_block, strict=True):
                    totals[block_name] += weight * block_effects
        return np.concatenate([*totals.values()])

    def _compute_scales(self, name: str, member: _Member, data: TrainingSet) -> np.ndarray | None:
        """Return the `column_scales` of the `member` called `name`, whose inputs are in `data`."""
        first_block = data.blocks[0]
        if name == "contrasts":
            return _compute_ngram_scales(first_block, data)
        if isinstance(member.head, BoostedHead):
            width = sum(block.shape[1] for block in data.blocks)
            scales = np.ones((width, data.training_masks.shape[1]))
            scales[first_block.shape[1] - self.ramp_count : first_block.shape[1]] = 0
            return scales
        if member.inputs == ("structured",) and self.ramp_count >= _MIN_RAMPS_TO_RANK:
            return _compute_relevance_scales(first_block, data)
        return None

    def _create_members(
        self, has_many_ngrams: bool, is_flexible: bool = False
    ) -> dict[str, _Member]:
        """Return the members in fitting order. Each modality has one of its own, as a fallback.

        `is_flexible` applies to the fitting of members that read only the structured block.
        """
        linear, names = LinearHead(balanced=False), self.block_names
        structured_linear = replace(linear, is_flexible=is_flexible)
        vectors = tuple(name for name in _TEXT_VECTOR_BLOCKS if name in names)
        unimodal = {"on ngrams": ("ngrams",), "on vectors": vectors, "on image": ("image",)}
        members = {
            name: _Member(linear, inputs)
            for name, inputs in unimodal.items()
            if inputs and inputs[0] in names
        }
        stacked = tuple(members)
        excluded = "ngrams" if has_many_ngrams and len(names) > 1 else None
        members["joint"] = _Member(linear, tuple(name for name in names if name != excluded))
        if "ngrams" in names and not has_many_ngrams:
            members["contrasts"] = _Member(linear, ("ngrams",))
        if "structured" in names:
            extra_trees = BoostedHead(self.seed, is_flexible=is_flexible, extra_trees=True)
            trees = BoostedHead(self.seed)
            members["extra trees"] = _Member(extra_trees, ("structured",))
            # Without another modality, the joint regression is the one on this block.
            members["on structured" if stacked else "joint"] = _Member(
                structured_linear, ("structured",)
            )
            members["stack" if stacked else "trees"] = _Member(trees, ("structured", *stacked))
        return members


def _compute_prior(member_names: list[str], event_count: int) -> list[float]:
    full_prior = np.array([_FULL_PRIOR.get(name, 0.0) for name in member_names])
    fraction = event_count / (event_count + _PRIOR_MIDPOINT_EVENTS)
    is_joint = np.array(member_names) == "joint"
    return list(fraction * full_prior / full_prior.sum() + (1 - fraction) * is_joint)


def _compute_ngram_scales(ngrams: Matrix, data: TrainingSet) -> np.ndarray:
    """Return columns by fits: scales that grow with the log rate ratio between the strata."""
    values, stratum_count = sparse.csr_array(ngrams), len(data.outcome.stratum_names)
    occurs = sparse.csr_array(
        (np.ones_like(values.data), values.indices, values.indptr), values.shape
    )
    squared_norms, scales = np.bincount(values.indices, values.data**2, values.shape[1]), []
    one_hot = np.eye(stratum_count, dtype=np.float32)[data.outcome.assign_strata(data.y)]
    for mask in data.training_masks.T:
        membership = one_hot * mask[:, None]
        prevalence = (membership.sum(axis=0) + 1) / (membership.sum() + stratum_count)
        log_rates = np.log((occurs.T @ membership + 4 * prevalence) / prevalence)
        scale = 0.25 + np.ptp(log_rates, axis=1)
        norm_ratio = (squared_norms.sum() + 1e-9) / (squared_norms @ scale**2 + 1e-9)
        scales.append(scale * np.sqrt(norm_ratio))
    return np.column_stack(scales)


def _compute_relevance_scales(block: Matrix, data: TrainingSet) -> np.ndarray:
    """Return columns by fits: correlations with the strata, scaled to a mean square of 1."""
    one_hot = np.eye(len(data.outcome.stratum_names))[data.outcome.assign_strata(data.y)]
    squares, scales = block**2, []
    for mask in data.training_masks.T:
        weights = mask * (1.0 if data.weights is None else data.weights)
        weights = (weights / weights.sum()).astype(np.float32)
        residuals = ((one_hot - weights @ one_hot) * weights[:, None]).astype(np.float32)
        variances = np.maximum(squares.T @ weights - (block.T @ weights) ** 2, 1e-12)
        scale = np.linalg.norm(block.T @ residuals, axis=1) / np.sqrt(variances)
        scales.append(scale / np.sqrt(np.mean(scale**2) + 1e-12))
    return np.column_stack(scales)
