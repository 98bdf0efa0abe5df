"""Chartfuse predicts clinical outcomes from whole patient charts."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chartfuse.labels.task import Task
    from chartfuse.methods.estimators import Classifier, Regressor
    from chartfuse.methods.factory import load, method
    from chartfuse.methods.model import Model
    from chartfuse.readers import Cohort
    from chartfuse.runtime.errors import InputError
    from chartfuse.runtime.progress import show_progress
    from chartfuse.server.serving import serve
    from chartfuse.study.commands.check import check
    from chartfuse.study.commands.download import download
    from chartfuse.study.commands.evaluate import evaluate
    from chartfuse.study.commands.explain import explain
    from chartfuse.study.commands.export import export_meds
    from chartfuse.study.commands.extract import extract
    from chartfuse.study.commands.frames import embed, featurize
    from chartfuse.study.commands.init import init
    from chartfuse.study.commands.monitor import Monitoring, monitor
    from chartfuse.study.commands.predict import predict
    from chartfuse.study.commands.prompts import prompts
    from chartfuse.study.commands.recalibrate import Recalibration, recalibrate
    from chartfuse.study.commands.run import run
    from chartfuse.study.commands.summarize import summarize
    from chartfuse.study.results import Results

# Imported at first use, so that the command starts at once and `engines` needs no Polars.
_EXPORT_MODULES = {
    "Classifier": "methods.estimators",
    "Cohort": "readers",
    "InputError": "runtime.errors",
    "Model": "methods.model",
    "Monitoring": "study.commands.monitor",
    "Recalibration": "study.commands.recalibrate",
    "Regressor": "methods.estimators",
    "Results": "study.results",
    "Task": "labels.task",
    "check": "study.commands.check",
    "download": "study.commands.download",
    "embed": "study.commands.frames",
    "evaluate": "study.commands.evaluate",
    "explain": "study.commands.explain",
    "export_meds": "study.commands.export",
    "extract": "study.commands.extract",
    "featurize": "study.commands.frames",
    "init": "study.commands.init",
    "load": "methods.factory",
    "method": "methods.factory",
    "monitor": "study.commands.monitor",
    "predict": "study.commands.predict",
    "prompts": "study.commands.prompts",
    "recalibrate": "study.commands.recalibrate",
    "run": "study.commands.run",
    "serve": "server.serving",
    "show_progress": "runtime.progress",
    "summarize": "study.commands.summarize",
}
__all__ = [
    "Classifier",
    "Cohort",
    "InputError",
    "Model",
    "Monitoring",
    "Recalibration",
    "Regressor",
    "Results",
    "Task",
    "check",
    "download",
    "embed",
    "evaluate",
    "explain",
    "export_meds",
    "extract",
    "featurize",
    "init",
    "load",
    "method",
    "monitor",
    "predict",
    "prompts",
    "recalibrate",
    "run",
    "serve",
    "show_progress",
    "summarize",
]


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'chartfuse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"chartfuse.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
