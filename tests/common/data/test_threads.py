"""The pool of threads that generators use."""

import itertools
import threading

import pytest

from common.data.threads import map_ahead, open_pool


def test_a_generator_can_be_closed_by_one_of_its_own_threads():
    def generate():
        with open_pool(1) as pool:
            yield pool

    generator = generate()
    closing = next(generator).submit(generator.close)
    assert closing.exception(timeout=10) is None


def test_results_keep_their_order_when_a_later_item_ends_first():
    second_has_ended = threading.Event()

    def work(item):
        if item == 0:
            assert second_has_ended.wait(10)
        second_has_ended.set()
        return -item

    assert list(map_ahead(work, range(5), threads=2)) == [0, -1, -2, -3, -4]


@pytest.mark.parametrize(("ahead", "taken"), [(0, 3), (8, 9)])
def test_only_a_few_items_are_taken_ahead(ahead, taken):
    items = itertools.count()
    assert next(map_ahead(str, items, threads=2, ahead=ahead)) == "0"
    assert next(items) == taken
