import polars as pl
import pytest

from chartfuse.methods import registry
from tests.methods.planted import LABELS, MODALITIES, make_signal_table

SPECS = registry.list_methods().values()
TRAINED_SPECS = [spec for spec in SPECS if not spec.name.startswith("prompt-")]
GENERATING_SPECS = [spec for spec in TRAINED_SPECS if "llm" in spec.cost.roles]
"""A model with random weights generates noise, but the same noise for the same chart. So these get
one modality at a time, in which charts of a class are identical."""
ATTENTION_SPECS = [spec for spec in SPECS if "attention" in spec.name]


def get_names(specs):
    return [spec.name for spec in specs]


def get_aurocs(results):
    return dict(results.metrics.filter(pl.col("metric") == "auroc").select("label", "value").rows())


def list_signal_modalities(spec):
    """The concept CNN needs the notes only to find the mentions in."""
    unread = ["notes"] if spec.name == "text-concept-cnn" else []
    return [name for name in MODALITIES if name in spec.modalities and name not in unread]


@pytest.fixture(scope="module")
def noisy_study(write_study):
    return write_study(make_signal_table(240))


@pytest.fixture(scope="module")
def larger_study(write_study):
    return write_study(make_signal_table(480))


@pytest.fixture(scope="module")
def noiseless_study(write_study):
    return write_study(make_signal_table(72, noise=False))


@pytest.mark.parametrize(
    "name", get_names(spec for spec in TRAINED_SPECS if spec not in GENERATING_SPECS)
)
def test_a_method_learns_a_signal_in_each_modality_that_it_reads(name, run_method, noisy_study):
    spec = registry.get_method(name)
    labels = [f"in_{modality}" for modality in list_signal_modalities(spec)]
    unread = [label for label in LABELS if label not in labels and label != "in_entities"][:1]
    settings = {
        "epochs": {"vision": 1, "encoder": 3}.get(spec.cost.tuned_role, 12 * len(labels) + 12)
    }
    aurocs = get_aurocs(run_method(spec, noisy_study, labels + unread, **settings))
    assert {label: aurocs[label] for label in labels if aurocs[label] < 0.9} == {}
    assert all(aurocs[label] < 0.75 for label in unread)


@pytest.mark.parametrize(
    ("name", "modality"),
    [
        (spec.name, modality)
        for spec in GENERATING_SPECS
        for modality in list_signal_modalities(spec)
    ],
)
def test_a_signal_survives_the_agents(name, modality, run_method, noiseless_study):
    label = f"in_{modality}"
    results = run_method(
        registry.get_method(name), noiseless_study, [label], 24, modalities=[modality], epochs=1
    )
    assert get_aurocs(results)[label] > 0.9


@pytest.mark.parametrize("name", get_names(ATTENTION_SPECS))
def test_attention_learns_a_signal_from_the_interaction_of_two_modalities(
    name, run_method, larger_study
):
    spec = registry.get_method(name)
    labels = ["notes_xor_variables", *(["notes_xor_images"] if "images" in spec.modalities else [])]
    # Without the hidden layer, which could learn it too, only the attention can.
    aurocs = get_aurocs(run_method(spec, larger_study, labels, hidden=0, epochs=30))
    assert min(aurocs.values()) > 0.85


def test_early_fusion_cannot_learn_the_interaction(run_method, larger_study):
    aurocs = get_aurocs(
        run_method(registry.get_method("fusion-early"), larger_study, ["notes_xor_variables"])
    )
    assert aurocs["notes_xor_variables"] < 0.8
