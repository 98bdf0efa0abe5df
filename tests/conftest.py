"""Shared fixtures. Each imports PyTorch only when a test requests it."""

import gc
import importlib.util
from pathlib import Path

import pytest

# tests/engines/test_cuda.py also runs on GPU machines that have no Hypothesis.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets, kept beside the checkout because their terms keep them out of it."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return directory


@pytest.fixture(scope="session")
def tiny_decoder(tmp_path_factory):
    """A function from a name in `tiny_models.DECODERS` to the directory of such a chat model."""
    from tests.tiny_models import save_decoder

    root = tmp_path_factory.mktemp("decoders")

    def get_directory(architecture):
        if not (root / architecture).exists():
            save_decoder(root / architecture, architecture)
        return str(root / architecture)

    return get_directory


@pytest.fixture(scope="session")
def tiny_llm(tiny_decoder):
    return tiny_decoder("qwen3")


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    from tests.tiny_models import save_vision_model

    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """ModernBERT with mean pooling, as in a sentence encoder."""
    from tests.tiny_encoders import save_encoder

    directory = tmp_path_factory.mktemp("encoder")
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return save_encoder(directory, "modernbert")


@pytest.fixture(scope="session")
def tiny_tagger(tmp_path_factory):
    from transformers import AutoModelForTokenClassification

    from tests.tiny_encoders import save_encoder

    names = dict(enumerate(["O", "B-Symptom", "I-Symptom", "B-Symptom/negated", "B-Drug"]))
    directory = tmp_path_factory.mktemp("tagger")
    return save_encoder(directory, "deberta", AutoModelForTokenClassification, id2label=names)


@pytest.fixture(autouse=True, scope="module")
def freeze_heap():
    """Unloading a model collects garbage, which need not scan the imported libraries each time."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker is left to finish one alone."""
    slowest = ("contract", "test_interruptions", "test_ray", "test_run.py", "test_docs")
    items.sort(key=lambda item: not any(name in str(item.path) for name in slowest))
