"""scikit-learn estimators that fit a method to a data frame."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from chartfuse.cohort import column_names
from chartfuse.cohort.faults import get_max_fault_count
from chartfuse.labels.settings import THRESHOLD_KEYS, LabelSettings
from chartfuse.labels.task import Task
from chartfuse.methods import factory
from chartfuse.readers.frame_cohort import (
    convert_frame,
    is_frame,
    list_frame_columns,
    read_scoring_frame,
)
from chartfuse.readers.settings import DataSettings
from chartfuse.runtime.errors import InputError

_DATA_KEYS = DataSettings.model_fields.keys() - {"encounters", "format", "path", "labels", "where"}
_TASK_KEYS = ("question", "criteria", "confounders", "language")
_PLAIN_CLASS_NAME = re.compile(r"[a-zA-Z0-9]+(?:[ _-][a-zA-Z0-9]+)*")


class _Estimator(BaseEstimator):
    """What `Classifier` and `Regressor` share. Each of `settings` is a parameter of its own."""

    def __init__(
        self,
        method: str = "auto",
        *,
        text: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        patient: str | None = None,
        preset: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
        **settings: Any,
    ) -> None:
        self.method = method
        self.text = text
        self.features = features
        self.patient = patient
        self.preset = preset
        self.random_state = random_state
        self._settings = settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the named parameters and the other settings. `deep` is scikit-learn's."""
        return super().get_params(deep) | self._settings

    def set_params(self, **parameters: Any) -> Self:
        """Set `parameters`, and return the estimator. `fit` reports an unknown name."""
        for key in [*parameters]:
            if key.partition("__")[0] not in self._get_param_names():
                self._settings = self._settings | {key: parameters.pop(key)}
        return super().set_params(**parameters)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _select_parameters(self, keys: Any) -> dict[str, Any]:
        parameters = self.get_params(deep=False)
        return {key: parameters[key] for key in keys if parameters.get(key) is not None}

    def _convert_input(self, X: Any, *, reset: bool) -> Any:
        """Return `X` as a frame with the training columns. Those of an array are x0, x1, ..."""
        has_names = is_frame(X) and all(isinstance(name, str) for name in X.columns)
        if has_names and (reset or hasattr(self, "feature_names_in_")):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        X = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite="allow-nan")
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(X.shape[1])])
        if X.dtype.kind not in "iufb":
            X = np.where(np.not_equal(X, None) & (X == X), X.astype(str), None)  # type: ignore[call-overload]
        return pl.DataFrame(dict(zip(names, X.T.tolist(), strict=True)))

    def _fit_model(self, X: Any, y: pl.Series, label_settings: dict[str, Any]) -> None:
        """Set `model_`, whose label is named after `y`."""
        check_consistent_length(X, y)
        if len(y) < 2:
            raise InputError("X has 1 sample, and a model needs several to learn from.")
        columns, name = list_frame_columns(X), y.name or "target"
        while not y.name and column_names.find_column(name, columns):
            name += "0"
        frame, data_keys = convert_frame(X), self._select_parameters(_DATA_KEYS)
        if column_names.find_column(name, columns) and self.features is None:
            raise InputError(f"X has the column {name!r}, which is the label y. Drop it from X.")
        label = label_settings | self._select_parameters(THRESHOLD_KEYS)
        task = {"labels": [name], "label": {name: LabelSettings.parse(label, "y")}}
        others = self.get_params(deep=False).keys() - {*_DATA_KEYS, *_TASK_KEYS, *THRESHOLD_KEYS}
        settings = self._select_parameters(sorted(others - {"method", "random_state"}))
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        index_levels = set(frame.columns[1:]) - {*columns, data_keys.get("id"), self.patient}
        frame = frame.drop(index_levels if hasattr(X, "iloc") else (), strict=False)
        self.model_ = factory.method(self.method, seed=int(seed), **settings).fit(
            frame.with_columns(y.alias(name)),
            Task.parse(task | self._select_parameters(_TASK_KEYS), type(self).__name__),
            **data_keys,
        )
        self._data_keys = data_keys

    def _predict_outputs(self, X: Any) -> np.ndarray:
        """Return the model's outputs for `X`, with `_fallback_outputs` for a few invalid charts."""
        check_is_fitted(self)
        frame = self._convert_input(X, reset=False)
        cohort = read_scoring_frame(frame, self.model_.input_schema, self._data_keys)
        [outputs] = self.model_.predict_proba(cohort).values()
        if (is_invalid := np.isnan(outputs[:, 0])).any():
            cause = next(iter(cohort.faults.values()), "The log gives the cause.")
            message = f"{is_invalid.sum():,} of {len(outputs):,} rows cannot be scored. {cause}"
            if is_invalid.sum() > get_max_fault_count(len(outputs)):
                raise InputError(message)
            warnings.warn(f"{message} They get the training average.", stacklevel=3)
        return np.where(is_invalid[:, None], self._fallback_outputs, outputs)


class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier that fits `method` to a pandas or Polars frame, or to an array.

    `text` names the columns of free text, and `patient` the column whose rows stay together in the
    inner folds. `features` names the variables, which by default are all the other columns.
    `preset` selects the pretrained models, and `random_state` is the seed. `settings` are further
    keys of `[data]`, `[models]` or the method, the task's `question` or `language`, `cache`, or one
    of `flag_share`, `sensitivity` and `threshold`. A grid search can set each of them.

    After `fit`, `model_` is the fitted `Model`. A few rows that it cannot score get the training
    average, with a warning. More than 2% of the rows raise `InputError`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the rows of `X` and their classes `y`, and return the estimator."""
        X, (name, y) = self._convert_input(X, reset=True), _convert_target(y, dtype=None)
        check_classification_targets(y)
        classes, indices, counts = np.unique(y, return_inverse=True, return_counts=True)
        if len(classes) < 2:
            raise InputError("y has only one class, and a model needs two to learn from.")
        names = _name_classes(classes)
        settings = {"classes": names} | ({"positive": names[1]} if len(names) == 2 else {})
        self._fit_model(X, pl.Series(name, names).gather(indices), settings)
        self.classes_, self._fallback_outputs = classes, counts / len(y)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the calibrated probabilities of the rows of `X`, in the order of `classes_`."""
        return self._predict_outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class of each row of `X`, or apply the threshold if one is set."""
        probabilities = self._predict_outputs(X)
        if self._select_parameters(THRESHOLD_KEYS):
            return self.classes_[self.model_.fitted.decide([probabilities])[:, 0]]
        return self.classes_[probabilities.argmax(axis=1)]


class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor that fits `method` to a pandas or Polars frame, or to an array.

    `text`, `features`, `patient`, `preset`, `random_state` and `settings` are as in `Classifier`.
    After `fit`, `model_` is the fitted `Model`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the rows of `X` and their numbers `y`, and return the estimator."""
        X, (name, y) = self._convert_input(X, reset=True), _convert_target(y, dtype=np.float64)
        self._fit_model(X, pl.Series(name, y), {"kind": "number"})
        self._fallback_outputs = np.quantile(y, [0.5, 0.05, 0.95])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the estimate, a conditional median, for each row of `X`."""
        return self._predict_outputs(X)[:, 0]

    def predict_interval(self, X: Any) -> np.ndarray:
        """Return the lower and upper limit of the 90% prediction interval of each row of `X`."""
        return self._predict_outputs(X)[:, 1:]


def _convert_target(y: Any, dtype: type | None) -> tuple[str, np.ndarray]:
    """Return the name of `y`, which may be empty, and its values as a vector."""
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    name = getattr(y, "name", None)
    values = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=dtype, input_name="y")
    return name if isinstance(name, str) else "", values


def _name_classes(classes: np.ndarray) -> list[str]:
    """Return `classes` as text, or their indices if the readers would respell or merge that."""
    names = [str(int(value) if isinstance(value, float) else value) for value in classes.tolist()]
    is_plain = all(map(_PLAIN_CLASS_NAME.fullmatch, names))
    if is_plain and len({name.casefold() for name in names}) == len(names):
        return names
    return [str(index) for index in range(len(names))]
