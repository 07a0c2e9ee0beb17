"""Runs many jobs in forked workers, so that one that crashes or hangs costs no other's result."""

import gc
import multiprocessing
import time
from multiprocessing.connection import wait
from typing import NamedTuple


class Crash(NamedTuple):
    reason: str


def _serve(connection, function):
    while True:
        connection.send(function(connection.recv()))


class _Worker:
    def __init__(self, function, jobs):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, function), daemon=True)
        self.process.start()
        theirs.close()
        self.jobs_left = jobs

    def start(self, job, timeout):
        self.job, self.deadline = job, time.monotonic() + timeout
        self.jobs_left -= 1
        self.connection.send(job)

    def result(self):
        try:
            return self.connection.recv() if self.connection.poll() else Crash("it took too long")
        except EOFError:
            self.process.join()
            return Crash(f"the process ended with status {self.process.exitcode}")

    def stop(self):
        self.process.kill()
        self.process.join()


def isolated(function, jobs, workers, timeout, jobs_per_worker=40):
    """Yields each job as it ends, with `function(job)` or a `Crash`.

    A fresh fork is slow until it has copied the pages that it touches, and an old one is large.
    """
    gc.freeze()  # Collections would otherwise walk over all of PyTorch, again and again.
    pending, idle, busy = list(jobs)[::-1], [], []
    try:
        while pending or busy:
            while pending and len(busy) < workers:
                busy.append(idle.pop() if idle else _Worker(function, jobs_per_worker))
                busy[-1].start(pending.pop(), timeout)
            ready, now = wait([x.connection for x in busy], timeout=1), time.monotonic()
            for worker in [x for x in busy if x.connection in ready or now > x.deadline]:
                result = worker.result()
                busy.remove(worker)
                if worker.jobs_left and not isinstance(result, Crash):
                    idle.append(worker)
                else:
                    worker.stop()
                yield worker.job, result
    finally:
        for worker in idle + busy:
            worker.stop()
        gc.unfreeze()
