"""Errors and warnings that concern single charts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log

Faults = Mapping[str, str]
"""By encounter id, the reason why its chart cannot be used."""
_collected_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class Exclusion(str):
    """The fault of a valid chart that is outside the cohort. Their number has no limit.

    It is also the reason in the cohort flow, so it names no patient.
    """

    __slots__ = ()


NO_PREDICTION_TIME = Exclusion("no prediction time")


class InvalidChartsError(InputError):
    """An operation failed on the charts in `faults`, and can be retried without them."""

    def __init__(self, faults: Faults) -> None:
        super().__init__(_format_first_fault(faults))
        self.faults = faults


def get_max_fault_count(chart_count: int) -> int:
    """Return how many of `chart_count` charts may be invalid in training.

    The limit is 2%, or in a small cohort up to 3 charts if that is at most 10%.
    """
    return max(chart_count // 50, min(chart_count // 10, 3))


def check_fault_limit(faults: Faults, chart_count: int) -> None:
    """Raise InputError if `faults`, apart from exclusions, exceed the limit for `chart_count`.

    Many faults have a systematic cause, so dropping their charts would bias the model.
    """
    faults = {key: cause for key, cause in faults.items() if not isinstance(cause, Exclusion)}
    if len(faults) > get_max_fault_count(chart_count):
        summary = (
            f"At least {len(faults):,} of the {chart_count:,} charts are bad, "
            "too many to leave out. "
        )
        raise InputError((summary if len(faults) > 1 else "") + _format_first_fault(faults))


def _format_first_fault(faults: Faults) -> str:
    return "Encounter {!r}: {}".format(*next(iter(faults.items())))


def emit_warning(message: str) -> None:
    """Add `message` to the list of the innermost `collect_warnings`, or log it if there is none.

    Use it for every warning that can arise in scoring: the server returns those to the sender of
    the chart, and must not log them.
    """
    messages = _collected_warnings.get()
    if messages is None:
        log.warning("%s", message)
    elif message not in messages:
        messages.append(message)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the distinct messages of `emit_warning` in this thread."""
    messages: list[str] = []
    with _collected_warnings.set(messages):
        yield messages
