import subprocess
import sys

import pytest
import torch

from chartfuse.engines import registry
from chartfuse.engines.hub import locate_model
from chartfuse.engines.settings import ModelSettings
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError


def test_auto_selects_openvino_only_for_convertible_models(tiny_decoder):
    def select_engine(architecture, **settings):
        model_pool = RunContext(ModelSettings(**settings)).model_pool
        backend = registry.create_backend(locate_model(tiny_decoder(architecture)), model_pool)
        return backend.describe_generation()["engine"]

    assert select_engine("qwen3") == (
        "transformers" if torch.accelerator.is_available() else "openvino"
    )
    assert (
        select_engine("llama3")
        == select_engine("gemma3")
        == select_engine("qwen3", precision="fp32")
        == "transformers"
    )
    with pytest.raises(InputError, match="OpenVINO cannot run"):
        select_engine("llama3", engine="openvino")


def test_engines_need_neither_polars_nor_openvino_and_report_no_usage():
    script = """
import sys
import chartfuse.engines.pytorch.transformers_engine, chartfuse.engines.pytorch.vision
import chartfuse.engines.registry
import chartfuse.training.lora
assert not {"polars", "openvino"} & set(sys.modules)
from chartfuse.engines.openvino.engine import import_openvino
import_openvino()
assert not [name for name in sys.modules if name.startswith("openvino_telemetry.")]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
