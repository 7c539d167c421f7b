"""Decoding photos in threads, a little ahead of the network that reads them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

DECODING_THREADS = min(16, os.cpu_count() or 1)


def mapped_ahead[T, R](
    function: Callable[[T], R], items: Iterable[T], ahead: int, threads: int = DECODING_THREADS
) -> Iterator[R]:
    """`map` in threads, in order, holding at most `ahead` results. Pillow releases the GIL."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
