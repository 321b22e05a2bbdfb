import threading

import pytest

from tests.conftest import wait_until
from topicmill.common.thread_pool import ThreadPool


@pytest.mark.parametrize("thread_count", [1, 5])
def test_tasks_run_concurrently_and_keep_their_threads(thread_count):
    barrier, initial_threads = threading.Barrier(thread_count), set(threading.enumerate())

    def get_thread_id(_):
        barrier.wait(30)
        return threading.get_ident()

    with ThreadPool(thread_count) as pool:
        thread_ids = pool.run(get_thread_id)
        assert len(set(thread_ids)) == thread_count
        assert pool.run(get_thread_id) == thread_ids
        assert pool.map(str, range(100)) == list(map(str, range(100)))
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_an_error_releases_the_other_tasks_and_the_pool_stays_usable():
    released = threading.Event()

    def fail_or_wait(index):
        return 1 / 0 if index == 2 else released.wait(30)

    with ThreadPool(4) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.run(fail_or_wait, released.set)
        assert released.is_set()
        assert pool.run(abs) == [0, 1, 2, 3]
