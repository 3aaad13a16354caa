"""The library's one thread pool.

It grows whenever no thread is idle, so a task that starts tasks of its own never waits for a thread. Callers
bound how many of theirs run at once. Every task sees its caller's settings, and counts in its profiles.
"""

import atexit
import concurrent.futures
import contextlib
import contextvars
import functools
import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tpuapps.backends.hardware import core_sharers
from tpuapps.core import activity
from tpuapps.runtime.forks import in_forked_child

Item = TypeVar("Item")
Value = TypeVar("Value")

_IDLE_SECONDS = 2
_EXIT_SECONDS = 5

# The inbox of each idle thread. The last to finish, whose cache is warmest, is the first to be used.
_idle: list[queue.SimpleQueue] = []
_groups: "weakref.WeakSet[TaskGroup]" = weakref.WeakSet()


def _start(job: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="tpuapps", daemon=True).start()
        except BaseException:
            inbox.put(sys.exit)  # after Ctrl-C the thread may run all the same, and no job would come
            raise
    inbox.put(job)


def _serve(inbox: queue.SimpleQueue) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            with contextlib.suppress(ValueError):  # just taken, so a job is on its way
                _idle.remove(inbox)
                return
        else:
            _idle.append(inbox)


def _as_task(sharers: int, function: Callable[..., Value], *args: Any) -> Value:
    core_sharers.set(core_sharers.get() * sharers)
    with activity.working():
        return function(*args)


def with_share(sharers: int, function: Callable[..., Value], *args: Any) -> Value:
    """Call `function` on this thread, as one of so many that share the cores."""
    return contextvars.copy_context().run(_as_task, sharers, function, *args)


def fork_join(function: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Call `function` on all the items at once, the first on this thread. Each call has a share of the cores.

    All calls have ended when this returns or raises.
    """
    errors: list[BaseException] = []
    running: list[threading.Lock] = []

    def run(context: contextvars.Context, item: Item, lock: threading.Lock) -> None:
        try:
            context.run(_as_task, len(items), function, item)
        except BaseException as error:  # noqa: BLE001 (the caller raises it)
            errors.append(error)
        finally:
            lock.release()

    def join() -> None:
        with activity.waiting():
            for lock in running:
                with lock:
                    pass

    try:
        for item in items[1:]:
            lock = threading.Lock()
            lock.acquire()
            _start(functools.partial(run, contextvars.copy_context(), item, lock))
            running.append(lock)
        with_share(len(items), function, items[0])
        join()
    except BaseException:
        join()
        raise
    if errors:
        raise errors.pop(0)


class TaskGroup:
    """Tasks that start in order, at most `limit` at once. A task's error also fails those that are queued.

    Leaving the `with` block cancels the queued tasks and waits for the running ones. With `share_cores`,
    `cores()` gives each task its share. `background` tasks mostly wait, so profiles leave them out.
    """

    def __init__(self, limit: int, *, share_cores: bool = False, background: bool = False) -> None:
        self._limit = limit
        self._sharers = limit if share_cores else 1
        self._background = background
        self._reset()
        _groups.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may close a group on any thread
        self._queued: deque[tuple[Future, Callable[[], Any]]] = deque()
        self._running: dict[int, Future] = {}
        self._threads = 0

    def __enter__(self) -> "TaskGroup":
        return self

    def __exit__(self, *error: object) -> None:
        if not sys.is_finalizing():  # by then the threads are stopped for good
            with activity.waiting():
                concurrent.futures.wait(self._cancel())

    def submit(self, function: Callable[..., Value], *args: Any) -> Future[Value]:
        """Queue `function(*args)`. Wait for it with `activity.result_of`."""
        future: Future[Value] = Future()
        call = (function, *args) if self._background else (_as_task, self._sharers, function, *args)
        with self._lock:
            self._queued.append((future, functools.partial(contextvars.copy_context().run, *call)))
            if self._threads < self._limit:
                _start(self._drain)
                self._threads += 1
        return future

    def _drain(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        thread = threading.get_ident()
        with self._lock:
            if not self._queued:
                self._threads -= 1
                return False
            future, call = self._queued.popleft()
            if not future.set_running_or_notify_cancel():
                return True
            self._running[thread] = future
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001 (the caller raises it)
            self._fail(future, error)
        del self._running[thread], future, call  # the traceback holds this frame, and would keep them
        return True

    def _fail(self, future: Future, error: BaseException) -> None:
        with self._lock:
            future.set_exception(error)
            while self._queued:
                if (later := self._queued.popleft()[0]).set_running_or_notify_cancel():
                    later.set_exception(error)

    def _cancel(self) -> list[Future]:
        """Cancel the queued tasks, and give those that other threads are running."""
        with self._lock:
            while self._queued:
                self._queued.popleft()[0].cancel()
            running = self._running.copy()
        running.pop(threading.get_ident(), None)
        return list(running.values())


@in_forked_child
def _forget_threads() -> None:
    _idle.clear()
    for group in _groups:
        group._reset()


@atexit.register
def _finish_running_tasks() -> None:
    """A thread that is stopped inside XLA or Arrow can abort the process, so each gets a moment to end."""
    concurrent.futures.wait([task for group in list(_groups) for task in group._cancel()], _EXIT_SECONDS)
