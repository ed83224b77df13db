"""The threads inside one rank. Kernels release the GIL, so Python threads run them in parallel."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from queue import SimpleQueue
from threading import BrokenBarrierError
from typing import Any, Self

from mpigbdt.timing import clock

# Waking a thread costs about as much as this many elementary operations.
_MIN_OPERATIONS_PER_WORKER = 50_000
_IDLE_POLL_SECONDS = 0.02


class _ThreadGroup(threading.local):
    """The group of threads that the calling thread leads in `ThreadPool.run_groups`."""

    index = 0
    errors: Sequence[BaseException] = ()  # These are the exceptions of all groups so far.


thread_group = _ThreadGroup()


def count_useful_workers(operation_count: int) -> int:
    """Return the largest worker count, at least 1, that pays off for `operation_count` operations."""
    return max(1, operation_count // _MIN_OPERATIONS_PER_WORKER)


class _WorkerThread(threading.Thread):
    """Runs each function of `tasks` until it takes None, and puts (result, exception) into `outcomes`."""

    def __init__(self) -> None:
        super().__init__(name="mpigbdt worker", daemon=True)
        self.tasks: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self.outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run(self) -> None:
        while task := self.tasks.get():
            try:
                self.outcomes.put((task(), None))
            except BaseException as error:
                self.outcomes.put((None, error))
            del task  # It references the memory of a fit.


def _request_exit(threads: list[_WorkerThread]) -> None:
    """Make each of `threads` exit after its pending tasks, without waiting for that."""
    for thread in threads:
        thread.tasks.put(None)


class ThreadPool:
    """Runs functions on up to `size` threads, of which the first is the caller's.

    One thread at a time may submit work, and that work may not submit more. Threads start on demand,
    and are joined by `close`, at the end of a `with` block, and after any exception.
    `run_groups` is the exception: each of its tasks may use the pool, and gets its group's threads.
    """

    def __init__(self, size: int = 1) -> None:
        self._size = size
        self._local = threading.local()  # In a task of `run_groups`, its `pool` has the group's threads.
        self._threads: list[_WorkerThread] = []
        weakref.finalize(self, _request_exit, self._threads)

    @property
    def size(self) -> int:
        """The number of threads on which the calling thread can run work, including itself."""
        return getattr(self._local, "pool", self)._size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Join all threads. Later work starts new ones."""
        _request_exit(self._threads)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        self._threads.clear()
        if nested_pool := vars(self).get("nested_pool"):
            nested_pool.close()

    @cached_property
    def nested_pool(self) -> ThreadPool:
        """A second pool, for work that is submitted while this pool's threads are occupied."""
        return ThreadPool(self.size)

    def choose_worker_count(self, operation_count: int) -> int:
        """Return the number of this pool's threads that pays off for `operation_count` operations."""
        return min(self.size, count_useful_workers(operation_count))

    def run_workers[Result](
        self, task: Callable[[int], Result], worker_count: int, cancel: Callable[[], object] = lambda: None
    ) -> list[Result]:
        """Call `task(0)` to `task(worker_count - 1)` concurrently, and return their results in order.

        The first call runs on this thread. After an exception on this thread, which an interrupt can raise
        between any two statements, `cancel` must make the other calls return.
        """
        if worker_count == 1:
            return [task(0)]
        if group_pool := getattr(self._local, "pool", None):
            return group_pool.run_workers(task, worker_count, cancel)
        start_time = clock.get_path_time()

        def run_timed(worker_index: int) -> tuple[Result, int]:
            """Return the task's result and the critical-path time at which it finished."""
            clock.resume_after_wait(start_time, start_time)
            return task(worker_index), clock.get_path_time()

        try:
            while len(self._threads) < worker_count - 1:
                self._threads.append(_WorkerThread())
                self._threads[-1].start()
            threads = self._threads[: worker_count - 1]
            for worker_index, thread in enumerate(threads, 1):
                thread.tasks.put(partial(run_timed, worker_index))
            first_result = task(0)
            arrival_time = clock.get_path_time()
            outcomes = [thread.outcomes.get() for thread in threads]
            for _, error in outcomes:
                if error:
                    raise error
        except BaseException:
            cancel()
            self.close()
            raise
        results, end_times = zip(*(outcome for outcome, _ in outcomes), strict=True)
        clock.resume_after_wait(arrival_time, max(arrival_time, *end_times))
        return [first_result, *results]

    def run_groups[Result](
        self, task: Callable[[int], Result], group_count: int, poll: Callable[[], object]
    ) -> list[Result]:
        """Divide the threads into `group_count` groups, and return `task(group_index)` of each in order.

        Group 0 runs on this thread, and then calls `poll` periodically until the others have finished.
        A task must raise BrokenBarrierError soon after `thread_group.errors` has an element. The first
        other exception is raised here, when all threads are joined.
        """
        errors: list[BaseException] = []
        finished_groups = threading.Semaphore(0)

        def run_group(group_index: int) -> Result:
            """Call `task` with the group's share of the threads."""
            try:
                thread_group.index = group_index
                thread_group.errors = errors
                with ThreadPool((self._size + group_count - 1 - group_index) // group_count) as pool:
                    self._local.pool = pool
                    result = task(group_index)
            except BaseException as error:
                errors.append(error)
                raise
            finally:
                vars(self._local).clear()
                vars(thread_group).clear()
                finished_groups.release()
            if group_index == 0:
                for _ in range(group_count):
                    while not finished_groups.acquire(timeout=_IDLE_POLL_SECONDS):
                        poll()
            return result

        try:
            return self.run_workers(run_group, group_count, lambda: errors.append(BrokenBarrierError()))
        except BrokenBarrierError as error:  # It is only the consequence of another group's failure.
            cause = next((item for item in errors if not isinstance(item, BrokenBarrierError)), error)
        raise cause

    def parallel_for[Result](
        self, item_count: int, task: Callable[[slice], Result], operations_per_item: int = 1
    ) -> list[Result]:
        """Call `task` on one slice of `range(item_count)` per thread, and return the results in order.

        `operations_per_item` estimates the cost, which decides the number of threads.
        """
        if self.size == 1:
            return [task(slice(0, item_count))]
        worker_count = min(self.choose_worker_count(item_count * operations_per_item), max(item_count, 1))

        def process_slice(worker_index: int) -> Result:
            """Call `task` on the slice of the worker `worker_index`."""
            start = item_count * worker_index // worker_count
            stop = item_count * (worker_index + 1) // worker_count
            return task(slice(start, stop))

        return self.run_workers(process_slice, worker_count)

    def map[Item, Result](self, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return `task(item)` for all `items` in order. If several calls fail, raise for the first item."""
        if self.size == 1:
            return list(map(task, items))
        pending_items = list(enumerate(items))[::-1]
        results: list[Any] = [None] * len(pending_items)
        errors: dict[int, Exception] = {}

        def process_items(_: int) -> None:
            """Take pending items until none remains or any call has failed."""
            while not errors:
                try:
                    index, item = pending_items.pop()
                except IndexError:
                    return
                try:
                    results[index] = task(item)
                except Exception as error:
                    errors[index] = error

        self.run_workers(process_items, min(self.size, max(len(pending_items), 1)), pending_items.clear)
        if errors:
            raise errors[min(errors)]
        return results
