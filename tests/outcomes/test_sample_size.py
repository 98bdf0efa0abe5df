"""The expected sizes are the worked examples of Riley's papers and of pmsampsize."""

import math

import numpy as np
import pytest

from chartfuse.outcomes import sample_size


def convert_to_nagelkerke(cox_snell_r2, null_log_likelihood):
    return cox_snell_r2 / (1 - math.exp(2 * null_log_likelihood))


def test_two_classes_need_the_published_sizes():
    prevalences = np.array([0.826, 0.174])
    r2 = convert_to_nagelkerke(0.288, prevalences @ np.log(prevalences))
    sizes = sample_size.compute_for_classes(prevalences, 24, r2)
    assert sizes == pytest.approx(
        {"shrinkage": 623, "optimism": 662, "overall risk": 221}, rel=0.01
    )


def test_a_time_to_an_event_needs_the_published_size():
    events = 0.065 * 2.07
    r2 = convert_to_nagelkerke(0.051, events * math.log(events) - events)
    assert max(sample_size.compute_for_event(events, 0.122, 30, r2).values()) == 5143


def test_a_number_needs_the_published_size():
    sizes = sample_size.compute_for_number(25, 0.2)
    assert sizes == {"shrinkage": 918, "optimism": 401, "residual variance": 259}


def test_the_two_rarest_of_several_classes_determine_the_size():
    pair = sample_size.compute_for_classes(np.array([0.5, 0.5]), 10, 0.15)["shrinkage"]
    sizes = sample_size.compute_for_classes(np.array([0.8, 0.1, 0.1]), 10, 0.15)
    assert sizes["shrinkage"] == pytest.approx(pair / 0.2, abs=5)
