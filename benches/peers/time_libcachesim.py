"""Replays an oracleGeneral file in libCacheSim, for `cargo xtask bench-sim`.

Usage: time_libcachesim.py FILE CLASS PAGES. It prints the seconds that the replay alone took.
"""

import sys
import time

import libcachesim


def seconds(path: str, policy: str, pages: int) -> float:
    options = libcachesim.ReaderInitParam(ignore_obj_size=True)
    reader = libcachesim.TraceReader(path, libcachesim.TraceType.ORACLE_GENERAL_TRACE, options)
    # Its default table, of 2**24 buckets, would cost it time in a small cache.
    cache = getattr(libcachesim, policy)(pages, hashpower=max(16, pages.bit_length() + 1))
    start = time.perf_counter()
    cache.process_trace(reader)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(seconds(sys.argv[1], sys.argv[2], int(sys.argv[3])))
