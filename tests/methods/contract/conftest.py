"""Fixtures that apply the tests of this directory to every method, including plug-ins."""

import pytest

import chartfuse as cf
from chartfuse.methods import registry
from chartfuse.study.results import Results
from tests.methods import planted


@pytest.fixture(scope="package", params=list(registry.list_methods()))
def spec(request):
    return registry.get_method(request.param)


@pytest.fixture(scope="package")
def run_method(tmp_path_factory, tiny_encoder, tiny_llm, tiny_vision):
    """A function that runs one method on a study, without the report or its audit of agents."""
    common_overrides = {
        "models.preset": "tiny",
        "models.encoder": tiny_encoder,
        "models.llm": tiny_llm,
        "models.vision": tiny_vision,
        "models.engine": "transformers",
        "run.cache": str(tmp_path_factory.mktemp("cache")),
    }

    def run_study(spec, study, labels, reply_tokens=4, label_settings=None, **settings):
        valid_keys = spec.import_learner().Settings.model_fields
        method_overrides = {
            f"methods.{spec.name}.{key}": settings[key] for key in settings if key in valid_keys
        }
        overrides = (
            common_overrides
            | method_overrides
            | {"task.labels": list(labels), "agents.max_tokens": reply_tokens}
            | ({"task.label": label_settings} if label_settings else {})
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Results, "write", lambda *_, **__: None)
            patch.setattr("chartfuse.study.commands.run.audit_agents", lambda *_: {})
            output_directory = tmp_path_factory.mktemp("out")
            results = cf.run(study, output_directory, methods=spec.name, overrides=overrides)
        assert not results.failures
        return results

    return run_study


@pytest.fixture(scope="package")
def write_study(tmp_path_factory):
    return lambda table: planted.write_study(table, tmp_path_factory.mktemp("study"))
