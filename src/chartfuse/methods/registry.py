"""The registry of methods: those of registry.toml, and those that plug-ins add.

This module is quick to import. A method's learner is imported only when the method is used.
"""

import functools
import pkgutil
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from chartfuse.runtime.errors import InputError, suggest_name
from chartfuse.runtime.progress import log

if TYPE_CHECKING:
    from chartfuse.methods.learner import Learner, MethodSettings

ENTRY_POINT_GROUP = "chartfuse.methods"
STRUCTURED_MODALITIES = ("variables", "measurements", "codes")
EXTRAS = "extras"
"""In `MethodSpec.also_reads`, this stands for every table of `[data.extras]`."""
_INPUT_DESCRIPTIONS = {"entities": "entities (data.entities or models.tagger)"}
_MODALITY_GROUPS = {
    "structured": STRUCTURED_MODALITIES,
    "structured or images": (*STRUCTURED_MODALITIES, "images"),
    "anything": ("notes", *STRUCTURED_MODALITIES, "images"),
}


@dataclass(frozen=True)
class Cost:
    """The cost of a method, from which a run orders its methods and estimates its duration."""

    rank: int
    """A run fits its methods in ascending order of rank."""
    roles: Sequence[str] = ()
    """The roles of the pretrained models that read each chart once."""
    tuned_role: str | None = None
    """The role of the pretrained model that is fine-tuned in each fold."""
    regression_count: float = 1
    """One fit takes as long as this many logistic regressions."""
    overhead_rows: int = 0
    """The fixed cost of one fit, as a number of additional training rows."""
    deferred: bool = False
    """Whether the models of `roles` run in `fit` and `predict` instead of `prepare`."""


@dataclass(frozen=True)
class MethodSpec:
    """The registry entry of one method."""

    name: str
    """The name in `--methods` and `[methods.NAME]`."""
    summary: str
    """One sentence for `chartfuse methods`."""
    learner: str
    """The import path of the `Learner` subclass, as `module:Class`."""
    needs: tuple[tuple[str, ...], ...]
    """Groups of modalities. The cohort must have at least one modality of each group."""
    cost: Cost
    """The position in a run, and the inputs of the runtime estimate."""
    also_reads: Sequence[str] = ()
    """Optional modalities, which are read if the cohort has them."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that override the learner's defaults, so that several methods can share it."""
    can_be_saved: bool = True
    """If false, a run validates the method and saves no model."""
    is_discrete: bool = False
    """Whether a model gives few distinct risks. Those of its inner folds are then other values, so
    the share that a threshold flags is counted on the final model's."""

    @property
    def modalities(self) -> tuple[str, ...]:
        """The required and optional modalities."""
        required = [modality for group in self.needs for modality in group]
        return tuple(dict.fromkeys([*required, *self.also_reads]))

    def list_missing_inputs(self, modalities: Collection[str], tagger: str | None) -> list[str]:
        """Describe each group of `needs` that `modalities` does not satisfy.

        If `tagger` names a model, notes also provide entities.
        """
        available = {*modalities, *(["entities"] if tagger and "notes" in modalities else [])}
        return [
            " or ".join(_INPUT_DESCRIPTIONS.get(modality, modality) for modality in group)
            for group in self.needs
            if available.isdisjoint(group)
        ]

    def import_learner(self) -> type[Learner[Any]]:
        """Import and return the class that `learner` names."""
        learner_class: type[Learner[Any]] = pkgutil.resolve_name(self.learner)
        return learner_class

    def parse_settings(self, settings: Mapping[str, Any], name: str) -> MethodSettings:
        """Validate `settings` over `defaults`. Errors refer to the table `methods.{name}`."""
        merged = {**self.defaults, **settings}
        return self.import_learner().Settings.parse(merged, f"methods.{name}")


@functools.cache
def list_methods() -> Mapping[str, MethodSpec]:
    """Return every method by name, in ascending order of cost."""
    tables = tomllib.loads((files(__package__) / "registry.toml").read_text("utf-8"))
    specs = {name: _parse_spec(name, **table) for name, table in tables.items()}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            spec = _load_plugin(entry_point, specs)
        except Exception as error:
            # One broken package must not disable the other methods.
            log.warning("The method plug-in %s is skipped: %s", entry_point.value, error)
        else:
            specs[spec.name] = spec
    return dict(sorted(specs.items(), key=lambda item: (item[1].cost.rank, item[0])))


@functools.cache
def _list_estimator_methods() -> Mapping[str, MethodSpec]:
    return {
        f"sklearn-{kind}": _parse_spec(
            f"sklearn-{kind}",
            f"estimator:{kind.title()}Learner",
            ["anything"],
            {"rank": 45, "regression_count": 12},
            summary=f"A scikit-learn {kind}.",
            can_be_saved=False,
        )
        for kind in ("classifier", "regressor")
    }


def list_base_methods() -> Mapping[str, MethodSpec]:
    """Return `list_methods`, and the methods that need a scikit-learn estimator from Python."""
    return {**list_methods(), **_list_estimator_methods()}


def get_method(name: str) -> MethodSpec:
    """Return the method `name`, or raise InputError with the most similar name."""
    if name not in list_base_methods():
        raise InputError(f"There is no method {name!r}. {suggest_name(name, list_methods())}")
    return list_base_methods()[name]


def create_member(name: str, parent: Learner[Any], **settings: Any) -> Learner[Any]:
    """Create the learner of the method `name` with `settings`, as a member of ensemble `parent`."""
    spec = get_method(name)
    parsed = spec.parse_settings(settings, name)
    return spec.import_learner()(parsed, parent.task, parent.run_context, parent.seed)


def _parse_spec(
    name: str, learner: str, needs: list[str], cost: dict[str, Any], **fields: Any
) -> MethodSpec:
    return MethodSpec(
        name,
        learner=f"chartfuse.methods.learners.{learner}",
        needs=tuple(_MODALITY_GROUPS.get(group, (group,)) for group in needs),
        cost=Cost(**cost),
        **fields,
    )


def _load_plugin(entry_point: EntryPoint, registered_names: Collection[str]) -> MethodSpec:
    spec = entry_point.load()
    if not isinstance(spec, MethodSpec) or not isinstance(spec.cost, Cost):
        raise TypeError("it is not a MethodSpec with a Cost, as chartfuse.plugins defines them.")
    if spec.name in registered_names:
        raise ValueError(f"the name {spec.name!r} is already registered.")
    return spec
