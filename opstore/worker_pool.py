"""Background tasks. `concurrent.futures` imports `logging`, and hands every task to a thread."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Task[T]:
    """A call that runs once, in the first thread that needs it."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self.result: T | None = None
        """None until the call has returned."""

    def run(self) -> None:
        """Make the call or wait for it. Its exception is left for `get_result` to raise."""
        with self._lock:
            if self._function:
                try:
                    self.result = self._function()
                except Exception as error:
                    self._error = error
                self._function = None

    def get_result(self) -> T:
        """Make the call or wait for it, then return its result or raise its exception."""
        self.run()
        if self._error:
            raise self._error
        assert self.result is not None
        return self.result


class WorkerPool:
    """Up to `thread_count` threads, started on demand, that run tasks in order of submission."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[Task[object] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_closed = False

    def submit_task[T](self, task: Task[T]) -> None:
        """Queue `task`, unless the pool is closed."""
        with self._lock:
            if self._is_closed:
                return
            self._queue.put(task)  # type: ignore[arg-type]
            if len(self._threads) < self._thread_count:
                thread = threading.Thread(target=self._run_tasks, daemon=True)
                thread.start()
                self._threads.append(thread)

    def close(self) -> None:
        """Drop the queued tasks, and wait for the running ones."""
        with self._lock:
            self._is_closed = True
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _run_tasks(self) -> None:
        while (task := self._queue.get()) and not self._is_closed:
            task.run()
