"""Runs Ekiden in a process that measures itself on SIGUSR1: python -m tests.chaos.probe FILE ARGUMENTS..."""

import ctypes
import gc
import json
import re
import runpy
import signal
import sys
import threading
from pathlib import Path

import psutil
from redis.asyncio import Connection


class Mallinfo2(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def heap_bytes():
    """What malloc has given out. Unlike the resident size, it falls again with each free."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo2
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd


def resident_bytes():
    """Without the pages of files, which come and go with the machine's load."""
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return sum(map(int, sizes)) * 2**10


def count_threads():
    """Without those of gRPC's pool and of the bounded executors, which start them on demand.

    A second executor of a kind repeats the names of the first one's threads, so it does count.
    """
    native = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
    pooled = {thread.name for thread in threading.enumerate() if re.fullmatch(r"(uvloop|ekiden-\w+)_\d+", thread.name)}
    return len(native) - native.count("event_engine") - len(pooled)


def count_redis_sockets():
    """From redis-py's own connections: one that a killed Redis has left in the pool loses its address in a minute."""
    writers = (one._writer for one in gc.get_objects() if issubclass(type(one), Connection))
    return sum(writer is not None and not writer.is_closing() for writer in writers)


def measure(file):
    gc.collect()
    process = psutil.Process()
    figures = {
        "resident KiB": resident_bytes() // 2**10,
        "heap KiB": heap_bytes() // 2**10,
        "objects": sys.getallocatedblocks(),
        "descriptors": process.num_fds(),
        "threads": count_threads(),
    }
    unfinished = file.with_suffix(".unfinished")
    unfinished.write_text(json.dumps([figures, count_redis_sockets()]))
    unfinished.rename(file)


if __name__ == "__main__":
    file = Path(sys.argv.pop(1))
    signal.signal(signal.SIGUSR1, lambda *_: measure(file))
    runpy.run_module("ekiden", run_name="__main__")
