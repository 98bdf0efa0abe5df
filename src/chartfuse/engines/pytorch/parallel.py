"""One small batch on each core, which is faster than all cores on one batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

_MAX_REUSED_BLOCK_BYTES = 31 * 2**20


def map_across_cores[Batch, Result](
    function: Callable[[Batch], Result], batches: Iterable[Batch]
) -> Iterator[Result]:
    """Yield `function` of each of `batches` in order, with one batch on each PyTorch thread."""
    # Freeing one large block makes glibc keep smaller ones for reuse (see mallopt(3)). Otherwise
    # each layer's output needs new pages, and page faults take a quarter of the time.
    np.empty(_MAX_REUSED_BLOCK_BYTES, np.uint8)
    thread_count = torch.get_num_threads()
    pending: deque[Future[Result]] = deque()
    try:
        with ThreadPoolExecutor(
            thread_count, initializer=torch.set_num_threads, initargs=(1,)
        ) as pool:
            for batch in batches:
                pending.append(pool.submit(function, batch))
                if len(pending) > 2 * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        torch.set_num_threads(thread_count)
