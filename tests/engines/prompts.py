"""Prompts of random tokens, and an engine's replies to them in order."""

import numpy as np

from chartfuse.engines.prompt import Prompt, StoppingCriteria

STOP_AT_TOKEN_LIMIT = StoppingCriteria(stop_on_loop=False)


def create_random_prompts(prompt_count, prefix_length, max_tokens=9):
    generator = np.random.default_rng(0)
    prefix = generator.integers(6, 700, prefix_length).tolist()
    return [
        Prompt(
            prefix + generator.integers(6, 700, generator.integers(1, 60)).tolist(),
            1 + index % max_tokens,
        )
        for index in range(prompt_count)
    ]


def generate_replies(engine, prompts, criteria=STOP_AT_TOKEN_LIMIT):
    replies = {
        index: ids for batch in engine.generate(prompts, criteria) for index, ids in batch.items()
    }
    return [replies[index] for index in range(len(prompts))]
