import numpy as np
import pytest
import torch
from torch import nn

from chartfuse.engines.hub import locate_model
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.decoder import Decoder
from chartfuse.outcomes.classification.objective import CrossEntropy
from chartfuse.training import loop, lora
from chartfuse.training.loop import TrainingSchedule, get_trained_weights, train_network, use_seed
from tests.tiny_models import DECODERS

X = torch.tensor(np.random.default_rng(0).normal(size=(80, 4)), dtype=torch.float32)
Y = (X[:, :1] > 0).long().numpy()
OBJECTIVES = [CrossEntropy(2)]
HELD_OUT = np.arange(80) % 5 == 0
PROMPTS = [Prompt(list(range(10 + length, 10 + 2 * length))) for length in (3, 40, 11)]


def run_training(directory=None, stop_after=None, y=Y):
    with use_seed(0):
        network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))
    steps = []

    def forward(rows):
        steps.extend([rows] * network.training)
        if len(steps) == stop_after:
            raise KeyboardInterrupt
        return [network(X[rows])]

    (held_out,) = train_network(
        network,
        forward,
        OBJECTIVES,
        y,
        HELD_OUT,
        TrainingSchedule(0.05, 8, 5),
        0,
        checkpoint_directory=directory,
    )
    return get_trained_weights(network), held_out, steps


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    expected_weights, expected, steps = run_training(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "interrupted", stop_after=12)
    weights, predictions, remaining_steps = run_training(tmp_path / "interrupted")
    assert len(remaining_steps) == len(steps) - 11
    np.testing.assert_equal(weights, expected_weights)
    np.testing.assert_array_equal(predictions, expected)
    weights, _, remaining_steps = run_training(tmp_path / "interrupted")
    assert not remaining_steps
    np.testing.assert_equal(weights, expected_weights)


def test_training_stops_early_and_never_steps_on_held_out_rows():
    _, _, steps = run_training(y=np.where(HELD_OUT[:, None], 1 - Y, Y))
    assert len(steps) == 3 * 8
    assert not HELD_OUT[np.concatenate(steps)].any()


@pytest.mark.parametrize("architecture", DECODERS)
@pytest.mark.parametrize("tuned_layer_count", [1, 2, 3])
def test_last_token_states_match_transformers_for_any_tuned_layer_count(
    tiny_decoder, architecture, tuned_layer_count
):
    from transformers import AutoModel

    files = locate_model(tiny_decoder(architecture))
    reference, decoder = files.load(AutoModel), Decoder.load(files, "fp32")
    unbatched = [
        reference(torch.tensor([prompt.ids])).last_hidden_state[0, -1] for prompt in PROMPTS
    ]
    (states_by_index,) = lora.compute_frozen_states(decoder, PROMPTS, tuned_layer_count % 3)
    frozen, expected = list(states_by_index.values()), torch.stack(unbatched).detach()
    np.testing.assert_allclose([states[-1] for states in frozen], expected, atol=1e-4)
    np.testing.assert_allclose(
        lora.compute_last_states(decoder, PROMPTS, frozen, tuned_layer_count), expected, atol=1e-4
    )


def test_only_adapters_are_trainable_and_they_are_removed_on_exit(tiny_llm):
    decoder = Decoder.load(locate_model(tiny_llm), "fp32")
    (states_by_index,) = lora.compute_frozen_states(decoder, PROMPTS, 2)

    def compute_states():
        return lora.compute_last_states(decoder, PROMPTS, list(states_by_index.values()), 2)

    before = compute_states()
    with lora.attach_adapters(decoder, 2, rank=4, alpha=8, dropout=0.0, seed=0) as top:
        trainable = [name for name, weight in decoder.named_parameters() if weight.requires_grad]
        assert all("lora_" in name for name in trainable)
        assert {name.split(".")[2] for name in trainable} == {"1", "2"}
        compute_states()[:, 0].sum().backward()
        torch.optim.SGD(top.parameters(), 0.1).step()
        assert not torch.allclose(compute_states(), before)
    assert torch.equal(compute_states(), before)


def test_a_batch_that_exceeds_memory_is_split_into_microbatches():
    def fit_weights(max_batch_size):
        with use_seed(0):
            network = nn.Linear(4, 2)

        def forward(rows):
            if network.training and len(rows) > max_batch_size:
                raise torch.OutOfMemoryError
            return [network(X[rows])]

        train_network(network, forward, OBJECTIVES, Y, HELD_OUT, TrainingSchedule(0.05, 7, 2), 0)
        return get_trained_weights(network)["weight"]

    np.testing.assert_allclose(fit_weights(2), fit_weights(7), atol=1e-5)
    with pytest.raises(torch.OutOfMemoryError):
        fit_weights(0)
