import time

import numba

from market.simulation.cpu_time import count_serving_time, measure_serving_time
from tests.market.experiments.support import spend_cpu_time


def test_timer_counts_only_the_cpu_time_of_marked_calls():
    @count_serving_time
    def serve():
        spend_cpu_time(0.05)
        time.sleep(0.2)

    with measure_serving_time() as timer:
        spend_cpu_time(0.2)
        serve()
        serve()
    seconds = timer.seconds
    serve()
    assert 0.1 <= timer.seconds == seconds < 0.25


def test_timer_excludes_compilation():
    kernel = numba.njit(lambda count: sum([index**2 for index in range(count)]))
    start_time = time.process_time()
    with measure_serving_time() as timer:
        assert count_serving_time(lambda: kernel(3))() == 5
    assert timer.seconds < (time.process_time() - start_time) / 2
