"""The variables, tests and codes that a model reads, as a form offers them."""

from pydantic import BaseModel

from chartfuse.cohort.column_names import find_column
from chartfuse.cohort.schema.input_schema import get_prediction_interval
from chartfuse.cohort.variables import NUMBER
from chartfuse.methods.model import Model
from chartfuse.parsing.spelling import normalize_code


class VariableDescription(BaseModel, use_attribute_docstrings=True):
    """A variable that the model reads."""

    kind: str
    values: list[str]
    """The categories that enough training patients had."""


class CodeDescription(BaseModel):
    """A code that enough training patients had."""

    code: str
    kind: str | None
    description: str | None


class ModelInputs(BaseModel, use_attribute_docstrings=True):
    """The modalities, variables, tests and codes that the model reads."""

    modalities: list[str]
    variables: dict[str, VariableDescription]
    measurements: dict[str, list[str]]
    """Each test's units in training, the most frequent first. An empty string means no unit."""
    codes: list[CodeDescription]
    spellings: dict[str, dict[str, str]]
    """By variable or test, how the training data spelled the lowercase categories or units."""
    requires_time: bool
    """Whether a chart must give its `time`, because the model predicts repeatedly."""


def describe_inputs(model: Model) -> ModelInputs:
    """Return the inputs of the fitted `model`."""
    profile = model.extras.get("training", {}).get("profile", {})
    display, schema = model.extras.get("display", {}), model.input_schema.values
    values = {
        name: list(profile.get("variables", {}).get(name, {}).get("levels", ()))
        for name, kind in model.variable_kinds.items()
        if kind != NUMBER
    }
    quantities = schema.measurements.tests
    tests = set(quantities)
    if fitted := model.fitted.get_structured_state():
        values = {name: [*{*values[name], *fitted.list_categories(name)}] for name in values}
        tests = set(fitted.list_test_units(quantities, model.variable_kinds))
    units = {
        name: [scale.unit or "" for scale in quantities[name].scales] if name in quantities else []
        for name in (sorted(tests) if "measurements" in model.modalities else ())
    }
    descriptions = display.get("code_descriptions", {})
    return ModelInputs(
        modalities=list(model.modalities),
        variables={
            name: VariableDescription(kind=kind, values=sorted(values.get(name, ())))
            for name, kind in model.variable_kinds.items()
            if not find_column(name, model.input_schema.questions)
        },
        measurements={name: [unit.lower() for unit in units[name]] for name in units},
        codes=[
            CodeDescription(
                code=code, kind=kind or None, description=descriptions.get(normalize_code(code))
            )
            for kind, codes in schema.codes.codes.items()
            for code in codes
        ],
        spellings={name: {unit.lower(): unit for unit in units[name] if unit} for name in units}
        | display.get("spellings", {}),
        requires_time=bool(get_prediction_interval(model.layout)),
    )
