import ctypes
import sys

import pytest

from chartfuse import InputError
from chartfuse.engines import registry, settings
from chartfuse.engines.hub import locate_model
from chartfuse.engines.settings import PRESETS, ModelSettings
from chartfuse.run_context import RunContext


@pytest.mark.parametrize(
    ("has_driver", "has_gpu", "expected"),
    [(False, False, "small"), (True, False, "small"), (True, True, "standard")],
)
def test_the_default_preset_depends_on_the_gpu(monkeypatch, has_driver, has_gpu, expected):
    def load_driver(name):
        if not has_driver:
            raise OSError(name)

    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    monkeypatch.setattr(ctypes, "CDLL", load_driver)
    monkeypatch.setattr(
        settings, "detect_default_preset", settings.detect_default_preset.__wrapped__
    )
    assert ModelSettings().get_model_name("llm") == PRESETS[expected]["llm"]
    assert ModelSettings().model_dump()["preset"] == expected
    assert ModelSettings(preset="tiny").get_model_name("llm") == PRESETS["tiny"]["llm"]


def test_without_openvino_auto_uses_transformers(monkeypatch, tiny_llm):
    monkeypatch.setitem(sys.modules, "openvino_genai", None)

    def describe_backend(engine):
        model_pool = RunContext(ModelSettings(engine=engine)).model_pool
        return registry.create_backend(locate_model(tiny_llm), model_pool).describe_generation()

    assert describe_backend("auto")["engine"] == "transformers"
    with pytest.raises(InputError, match="needs the package openvino_genai"):
        describe_backend("openvino")


def test_an_unavailable_model_names_the_setting_that_needs_none(monkeypatch, tmp_path):
    monkeypatch.setenv("CHARTFUSE_MODELS", str(tmp_path))
    with pytest.raises(InputError, match=r"without models\.encoder.*methods\.auto\.effort=low"):
        RunContext().model_pool.get_files("encoder")
