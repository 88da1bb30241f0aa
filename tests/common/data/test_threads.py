"""The pool of threads that generators use."""

from common.data.threads import open_pool


def test_a_generator_can_be_closed_by_one_of_its_own_threads():
    def generate():
        with open_pool(1) as pool:
            yield pool

    generator = generate()
    closing = next(generator).submit(generator.close)
    assert closing.exception(timeout=10) is None
