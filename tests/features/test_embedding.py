import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

from chartfuse import Cohort
from chartfuse.engines.encoders import int8
from chartfuse.engines.encoders.encoder import Encoder, get_default_pooling
from chartfuse.engines.encoders.window_tokenizer import WindowTokenizer
from chartfuse.engines.hub import locate_model
from chartfuse.engines.settings import ModelSettings
from chartfuse.features.embedding import Embedder
from chartfuse.features.extractors.text import TextSettings
from chartfuse.features.extractors.tokens import TextTokenExtractor
from chartfuse.run_context import RunContext
from tests.tiny_encoders import ENCODERS, create_word_piece_tokenizer, save_encoder

TOKENIZER = create_word_piece_tokenizer()
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NOTES = ["Severe dyspnea and mild cough.", "No fever.", "Patient given aspirin, and stable. " * 9]
needs_int8 = pytest.mark.skipif(not int8.is_supported(), reason="int8 is for x86 processors")


def create_embedder(name, precision="fp32", pooling="cls", window=512, overlap=64):
    run_context = RunContext(ModelSettings(precision=precision))
    return Embedder(locate_model(name), run_context, pooling, window, overlap)


@torch.no_grad()
def compute_reference_states(directory, ids):
    return AutoModel.from_pretrained(directory)(torch.tensor([ids]))[0][0].numpy()


@given(st.integers(0, 200), st.integers(4, 40), st.integers(0, 40))
def test_every_token_is_assigned_to_exactly_one_window(length, size, overlap):
    ids = list(range(100, 100 + length))
    windows = WindowTokenizer(TOKENIZER, size, overlap).split_windows([ids])
    assert [token for window in windows for token in window.ids[window.window_slice]] == ids
    assert all(window.ids[window.window_slice] == ids[window.text_slice] for window in windows)
    assert all(
        len(window.ids) <= size and (window.ids[0], window.ids[-1]) == (2, 3) for window in windows
    )


def test_a_special_token_written_in_a_note_stays_text():
    (ids,), _ = WindowTokenizer(TOKENIZER, 16, 0).tokenize_texts(["pain [SEP] [CLS]"])
    assert not {2, 3} & set(ids)


@pytest.mark.parametrize("architecture", ENCODERS)
@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_window_vectors_equal_those_of_the_reference_model(architecture, pooling, tmp_path):
    directory = save_encoder(tmp_path, architecture)
    actual = create_embedder(directory, pooling=pooling, window=32, overlap=8).embed_windows(NOTES)
    encoding = TOKENIZER(
        NOTES[2], max_length=32, stride=8, truncation=True, return_overflowing_tokens=True
    )
    states = [compute_reference_states(directory, ids) for ids in encoding["input_ids"]]
    expected = [state[0] if pooling == "cls" else state.mean(axis=0) for state in states]
    assert [len(vectors) for vectors in actual] == [1, 1, 5]
    np.testing.assert_allclose(actual[2], expected, atol=1e-5)


def test_a_window_is_never_longer_than_the_encoder_can_read(tmp_path):
    (actual,) = create_embedder(save_encoder(tmp_path, "camembert"), window=4096).embed_windows(
        ["pain " * 700]
    )
    assert len(actual) == 2


def test_a_type_is_the_mean_of_its_mentions_and_a_mention_of_its_tokens(tiny_encoder, tmp_path):
    (tmp_path / "a.ann").write_text(
        "T1\tSign 7 14\tdyspnea\nT2\tSign 24 29\tcough\n"
        "T3\tSign 19 29\tmild cough\nA1\tNegated T3\n"
    )
    (tmp_path / "b.ann").write_text("T1\tSign 3 8\tfever\n")
    notes = pl.DataFrame({"visit": [1, 1], "note_id": ["a", "b"], "text": NOTES[:2]})
    cohort = Cohort(pl.DataFrame({"visit": [1, 2]}), id="visit", notes=notes, entities=tmp_path)
    run_context = RunContext(ModelSettings(encoder=tiny_encoder, precision="fp32"))
    actual = TextTokenExtractor(TextSettings(), "en", uses_entities=True).prepare(
        cohort, run_context
    )
    first, second = (
        compute_reference_states(tiny_encoder, TOKENIZER(note)["input_ids"]) for note in NOTES[:2]
    )
    expected = [(first[2:9].mean(axis=0) + first[11] + second[2]) / 3, first[10:12].mean(axis=0)]
    assert actual.type_names.tolist() == [["Sign", "Sign/negated"], []]
    np.testing.assert_allclose(actual.type_vectors.parts[0][0], expected, atol=1e-5)
    np.testing.assert_allclose(
        actual.window_vectors.compute_means()[0], (first.mean(0) + second.mean(0)) / 2, atol=1e-5
    )


def test_a_mention_in_a_later_window_is_embedded_from_that_window(tiny_encoder):
    text = "pain " * 40 + "fever"
    (actual,) = create_embedder(tiny_encoder, window=32, overlap=8).embed_entity_types(
        [text], [[(200, 205, 0)]]
    )
    last = compute_reference_states(tiny_encoder, TOKENIZER("pain " * 18 + "fever")["input_ids"])
    np.testing.assert_allclose(actual[0], [*last[-2], 1], atol=1e-5)


def test_embedding_entities_also_caches_the_window_vectors(tiny_encoder, monkeypatch):
    embedder = create_embedder(tiny_encoder)
    embedder.embed_entity_types(NOTES, [[(0, 2, 0)]] * 3)
    monkeypatch.setattr(Encoder, "compute_outputs", lambda *_: pytest.fail("the encoder ran again"))
    assert len(embedder.embed_windows(NOTES)) == 3


def test_pooling_follows_the_encoder(tmp_path):
    assert get_default_pooling(locate_model(MINILM)) == "mean"
    assert get_default_pooling(locate_model(save_encoder(tmp_path, "bert"))) == "cls"


@needs_int8
def test_int8_is_close_to_float32_and_the_same_in_any_batch():
    notes = [*NOTES, "No chills.", "No cough."]
    exact, quantized = (
        np.vstack(create_embedder(MINILM, precision, "mean").embed_windows(notes))
        for precision in ("fp32", "auto")
    )
    cosines = torch.cosine_similarity(torch.tensor(exact), torch.tensor(quantized))
    assert 0.98 < cosines.min() < 0.99999
    np.testing.assert_allclose(
        create_embedder(MINILM, "auto", "mean").embed_windows(notes[-1:])[0][0],
        quantized[-1],
        atol=1e-6,
    )


@needs_int8
def test_a_model_that_int8_would_degrade_runs_in_float32(tmp_path):
    model = AutoModel.from_pretrained(save_encoder(tmp_path, "bert"))
    # One huge activation that the next layer ignores: harmless in floats, and the scale in int8.
    for layer in model.encoder.layer:
        layer.intermediate.dense.bias.data[0] = 1e4
        layer.output.dense.weight.data[:, 0] = 0
    model.save_pretrained(tmp_path)
    exact, actual = (
        create_embedder(str(tmp_path), precision).embed_windows(NOTES)[0]
        for precision in ("fp32", "auto")
    )
    np.testing.assert_allclose(actual, exact, atol=1e-6)


def test_the_thread_count_is_restored(tiny_encoder):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        create_embedder(tiny_encoder).embed_windows(NOTES)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(thread_count)
