"""One comparison with training, and the rule by which it raises an alarm.

An alarm needs a change that is both large and significant. With size alone, a small period would
raise alarms by chance. With significance alone, a large one would raise them for trivial changes.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import scipy

from chartfuse.cohort import column_names
from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.diagnostics.shift import LARGE_SHIFT, compare_proportions

FALSE_ALARM_RATE = 0.02
"""The bound on the probability of any alarm in any period, if nothing has changed."""


class Share(NamedTuple):
    """`part` of `total` rows, each of which is worth `weight` independent patients."""

    part: float
    total: float
    weight: float = 1.0

    @property
    def fraction(self) -> float:
        """`part` over `total`."""
        return self.part / self.total

    @property
    def is_small(self) -> bool:
        """Whether the share or its complement is a count that a page must not disclose."""
        return any(0 < round(part) < MIN_CELL_COUNT for part in (self.part, self.total - self.part))


class Comparison(NamedTuple):
    """The `statistic` of the input or output `name` in `period`, beside its `expected` value."""

    period: str
    check: str
    """The kind of comparison, such as "missing" or "alert_rate"."""
    name: str
    statistic: str
    value: float
    expected: float = math.nan
    low: float = math.nan
    high: float = math.nan
    shift: float = math.nan
    """The standardized difference from `expected`."""
    alarm: bool = False
    p: float = math.nan
    """NaN if nothing was tested, and 1 if the change is too small to raise an alarm."""
    shares: tuple[Share, ...] = ()
    """The counts behind `value` and `expected`, if they are shares."""


def compare_shares(
    key: tuple[str, str, str, str],
    observed: Share,
    expected: Share,
    ratio_limits: tuple[float, float] = (0, math.inf),
    *,
    only_increase: bool = False,
) -> Comparison:
    """Compare `observed` with `expected` by Fisher's exact test. `key` is the first four fields.

    A change is large if its standardized difference is, or if the ratio of the shares is outside
    `ratio_limits`. With `only_increase`, a decrease is never large.
    """
    value, reference = observed.fraction, expected.fraction
    shift = compare_proportions([expected.part, observed.part], [expected.total, observed.total])
    is_large = abs(shift) >= LARGE_SHIFT or (
        reference > 0 and not ratio_limits[0] <= value / reference <= ratio_limits[1]
    )
    p = 1.0
    if is_large and (shift > 0 or not only_increase):
        table = [
            [round(x.weight * x.part), round(x.weight * (x.total - x.part))]
            for x in (observed, expected)
        ]
        p = 2 * scipy.stats.fisher_exact(table, "greater" if shift > 0 else "less").pvalue
    return Comparison(*key, value, reference, shift=shift, p=p, shares=(observed, expected))


def mark_alarms(comparisons: Sequence[Comparison], ignored: Collection[str]) -> list[Comparison]:
    """Set `alarm` in `comparisons`, with Bonferroni's correction. The names `ignored` get none."""
    level = FALSE_ALARM_RATE / max(sum(not math.isnan(item.p) for item in comparisons), 1)
    return [
        item._replace(alarm=True)
        if item.p < level and not column_names.find_column(item.name, ignored)
        else item
        for item in comparisons
    ]
