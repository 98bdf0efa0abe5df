"""The target of a time to an event: a duration and a status, packed into one integer."""

import numpy as np

NO_EVENT = 0
"""The status of a duration that ended without an event. The causes are numbered from 1."""
_STATUS_BITS = 8


def encode_event_times(seconds: np.ndarray, statuses: np.ndarray) -> np.ndarray:
    """Return the targets of `seconds` and `statuses`. A negative status gives -1, for unknown."""
    return np.where(statuses < 0, -1, seconds.astype(np.int64) << _STATUS_BITS | statuses)


def decode_event_times(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds and statuses of the targets `y`. Both are -1 for an unknown target."""
    return y >> _STATUS_BITS, np.where(y < 0, -1, y & (2**_STATUS_BITS - 1))


def compute_states(y: np.ndarray, horizon: np.ndarray | int) -> np.ndarray:
    """Return the status of `y` at `horizon` seconds; -1 if it is unknown or censored earlier."""
    seconds, statuses = decode_event_times(y)
    is_unknown = (statuses <= NO_EVENT) & (seconds < horizon)
    return np.where(is_unknown, -1, np.where(seconds <= horizon, statuses, NO_EVENT))
