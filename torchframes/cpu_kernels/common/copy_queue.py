"""A queue of plain copies, which threads serve in blocks without ever taking the GIL.

The queue and its jobs are zeroed records of WORDS 64-bit words. On Linux, zeroed memory is an
unlocked mutex or an idle condition.
"""

from typing import Any

from numba.core import types

from .compiler import Kernel, NoConstants, inline
from .pointers import read, write

WORDS = 32
FIRST, LAST = range(2)  # the words of the queue
TARGET, SOURCE, NBYTES, BLOCK, CLAIMED, UNFINISHED, NEXT = range(7)  # of a job
CONDITION, MUTEX = 64, 128  # offsets in bytes
POST, WAIT, SERVE = range(3)

word = types.int64
_lock: Any = types.ExternalFunction("pthread_mutex_lock", types.intc(word))
_unlock: Any = types.ExternalFunction("pthread_mutex_unlock", types.intc(word))
_sleep: Any = types.ExternalFunction("pthread_cond_wait", types.intc(word, word))
_wake: Any = types.ExternalFunction("pthread_cond_broadcast", types.intc(word))
_move: Any = types.ExternalFunction("memmove", word(word, word, word))


@inline
def _post(queue: int, job: int) -> None:
    write(job, UNFINISHED, word, read(job, NBYTES, word))
    _lock(queue + MUTEX)
    if read(queue, FIRST, word):
        write(read(queue, LAST, word), NEXT, word, job)
    else:
        write(queue, FIRST, word, job)
    write(queue, LAST, word, job)
    _unlock(queue + MUTEX)
    _wake(queue + CONDITION)


@inline
def _wait(queue: int, job: int) -> None:
    _lock(queue + MUTEX)
    while read(job, UNFINISHED, word):
        _sleep(job + CONDITION, queue + MUTEX)
    _unlock(queue + MUTEX)


@inline
def _serve(queue: int) -> None:
    _lock(queue + MUTEX)
    while True:
        job = read(queue, FIRST, word)
        if not job:
            _sleep(queue + CONDITION, queue + MUTEX)
            continue
        start, end = read(job, CLAIMED, word), read(job, NBYTES, word)
        stop = min(end, start + read(job, BLOCK, word))
        write(job, CLAIMED, word, stop)
        if stop == end:
            write(queue, FIRST, word, read(job, NEXT, word))
        _unlock(queue + MUTEX)
        _move(read(job, TARGET, word) + start, read(job, SOURCE, word) + start, stop - start)
        _lock(queue + MUTEX)
        unfinished = read(job, UNFINISHED, word) - (stop - start)
        write(job, UNFINISHED, word, unfinished)
        if not unfinished:  # under the lock, since the job's owner may then free it
            _wake(job + CONDITION)


@Kernel
def _act(_: NoConstants, action: int, queue: int, job: int) -> None:
    if action == POST:
        _post(queue, job)
    elif action == WAIT:
        _wait(queue, job)
    else:
        _serve(queue)


# One kernel, so that a caller compiles it and sees any error. SERVE never returns.
act = _act.bind(NoConstants())
