"""Loading of an encoder for fine-tuning."""

from typing import Any

import torch

from chartfuse.engines.hub import ModelFiles

_ATTENTION_DROPOUTS = ("attention_probs_dropout_prob", "attention_dropout")


def load_for_tuning(files: ModelFiles, auto_class: Any, **options: Any) -> Any:
    """Load the model in `files` with `auto_class` and `options`, in float32.

    The word embeddings stay frozen: they are most of a multilingual model's weights, and trained
    ones would reveal which words occur in the training notes.
    """
    from transformers import AutoConfig

    config = files.load(AutoConfig)
    # Dropout on attention weights rules out the fused kernel, and doubles a step's time on a CPU.
    no_dropout = {name: 0.0 for name in _ATTENTION_DROPOUTS if hasattr(config, name)}
    model = files.load(auto_class, dtype=torch.float32, **no_dropout, **options)
    model.get_input_embeddings().requires_grad_(False)
    return model


def get_default_learning_rate(config: Any) -> float:
    """Return the learning rate for `config`: BERT's 4e-5 at a width of 768, higher if narrower."""
    return min(4e-5 * (768 / config.hidden_size) ** 2, 1e-3)
