import time

import pytest

from tfquant.ptq.threads import in_background


def test_calls_run_in_order_and_are_done_at_the_end():
    done = []
    with in_background() as later:
        for number in range(20):
            later(time.sleep, 0.002 * (number % 2))
            later(done.append, number)
    assert done == list(range(20))


@pytest.mark.parametrize("further", [0, 20])
def test_an_error_reaches_the_caller(further):
    with pytest.raises(ValueError, match="first"), in_background() as later:
        later(int, "first")
        for _ in range(further):
            later(int, "later")
