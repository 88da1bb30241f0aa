"""Working ahead in a second thread, so that the network need not wait for the work around it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `function` of each item, and compute the next result while the caller uses this one."""
    if len(items) <= 1:
        yield from map(function, items)
        return
    worker = ThreadPoolExecutor(max_workers=1)
    try:
        pending = [worker.submit(function, items[0])]
        for item in items[1:]:
            pending.append(worker.submit(function, item))
            yield pending.pop(0).result()
        yield pending.pop().result()
    finally:
        # After an error, the garbage collector may run this in the worker, which cannot wait for
        # itself.
        worker.shutdown(wait=False, cancel_futures=True)
