"""The reference of the Python API, from the signatures and docstrings of the exported names."""

import inspect
from annotationlib import Format

import chartfuse
from scripts.reference.markdown import format_header

# The classes' other attributes are for Chartfuse's own use.
_DOCUMENTED_MEMBERS = {
    "Cohort": ["modalities", "take", "sample", "only"],
    "Model": ["fit", "predict_proba", "predict", "classes", "describe", "save"],
    "Results": ["metrics", "predictions", "differences", "recommended", "failures", "left_out"],
    "Classifier": ["fit", "predict_proba", "predict"],
    "Regressor": ["fit", "predict", "predict_interval"],
    "Monitoring": [],
    "Recalibration": [],
    "Task": [],
    "InputError": [],
}


def render_blocks():
    yield format_header(
        "The Python API",
        "These names are available after `import chartfuse as cf`. "
        "[Using Python](python.md) has worked examples.",
    )
    for name in chartfuse.__all__:
        exported = getattr(chartfuse, name)
        yield from _render_object("##", f"cf.{name}", exported)
        for member in _DOCUMENTED_MEMBERS[name] if inspect.isclass(exported) else ():
            yield from _render_object("###", f"{name}.{member}", getattr(exported, member))


def _render_object(heading, name, value):
    yield f"{heading} `{name}`"
    if inspect.isfunction(value):
        yield f"```text\n{name}{_format_parameters(value)}\n```"
    yield inspect.getdoc(value)


def _format_parameters(function):
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    return inspect.Signature(
        [
            parameter.replace(annotation=parameter.empty)
            for name, parameter in parameters.items()
            if name != "self"
        ]
    )
