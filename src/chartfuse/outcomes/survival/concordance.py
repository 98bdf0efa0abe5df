"""Concordance of risks with outcomes: the weighted AUROC and the C-index, with their influences.

A row's influence is the derivative of the statistic by the number of times that the row counts.
"""

import numpy as np

from chartfuse.outcomes.survival.encoding import NO_EVENT, decode_event_times


def compute_auroc(
    risk: np.ndarray, is_case: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the AUROC of `risk` for `is_case` under `weights`, and each row's influence.

    The AUROC is NaN without both a case and a control.
    """
    ranks = np.unique(risk, return_inverse=True)[1]
    cases, controls = (np.bincount(ranks, weights * mask) for mask in (is_case, ~is_case))
    if not (cases.any() and controls.any()):
        return np.nan, np.zeros(len(risk))
    controls_below = (controls.cumsum() - controls / 2) / controls.sum()
    cases_above = 1 - (cases.cumsum() - cases / 2) / cases.sum()
    auroc = float(cases @ controls_below / cases.sum())
    case_influence = (controls_below - auroc) / cases.sum()
    control_influence = (cases_above - auroc) / controls.sum()
    return auroc, weights * np.where(is_case, case_influence[ranks], control_influence[ranks])


def compute_c_index(
    risk: np.ndarray, y: np.ndarray, cause: int, horizon: int
) -> tuple[float, np.ndarray]:
    """Return Harrell's C of `risk` for the status `cause` of `y`, and each row's influence.

    A case has the cause by `horizon` seconds. It is compared with each row that was still at risk
    after it or, following Wolbers, had a competing event. Without such a pair the result is NaN.
    """
    seconds, statuses = decode_event_times(y)
    is_case = (statuses == cause) & (seconds <= horizon)
    is_competing = (statuses != cause) & (statuses != NO_EVENT)
    times = np.where(is_competing, 2 * horizon + 1, 2 * seconds + ~is_case)
    times, ranks = (np.unique(values, return_inverse=True)[1] for values in (times, risk))
    later_concordant, later_pairs = _count_later_rows(times, ranks, np.ones(len(y), np.int64))
    if not (pair_count := later_pairs[is_case].sum()):
        return np.nan, np.zeros(len(y))
    c_index = float(later_concordant[is_case].sum() / pair_count)
    earlier_concordant, earlier_pairs = _count_later_rows(
        times.max() - times, ranks.max() - ranks, is_case.astype(np.int64)
    )
    concordant = is_case * later_concordant + earlier_concordant
    return c_index, (concordant - c_index * (is_case * later_pairs + earlier_pairs)) / pair_count


def _count_later_rows(
    times: np.ndarray, ranks: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two sums of `counts` for each row: over later rows with lower `ranks`, and over all
    later rows. An equal rank counts as half. `times` and `ranks` are integers from zero.

    This takes O(n log n) time, as a wavelet matrix: a stable partition by each bit of the rank,
    from the highest, keeps the rows with a common prefix adjacent and in the order of time.
    """
    order = np.argsort(-times, kind="stable")
    ends = np.searchsorted(-times[order], -times)
    later_counts = np.r_[0, counts[order].cumsum()][ends]
    # The range [starts, ends) has the later rows whose rank has the same prefix as the row's own.
    starts, lower_counts = np.zeros_like(ends), np.zeros_like(ends)
    ordered_ranks, ordered_counts = ranks[order], counts[order]
    for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
        is_clear, is_set = (ordered_ranks >> bit) & 1 == 0, (ranks >> bit) & 1 == 1
        clear_totals = np.r_[0, is_clear.cumsum()]
        count_totals = np.r_[0, (ordered_counts * is_clear).cumsum()]
        lower_counts += is_set * (count_totals[ends] - count_totals[starts])
        starts, ends = (
            np.where(is_set, clear_totals[-1] + index - clear_totals[index], clear_totals[index])
            for index in (starts, ends)
        )
        order = np.argsort(~is_clear, kind="stable")
        ordered_ranks, ordered_counts = ordered_ranks[order], ordered_counts[order]
    count_totals = np.r_[0, ordered_counts.cumsum()]
    return lower_counts + (count_totals[ends] - count_totals[starts]) / 2, later_counts
