"""The time and peak memory of a command, for the benchmarks."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

NOTHING = Path(os.devnull)


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost_of(command: Sequence[object], stdin: Path = NOTHING, stdout: Path = NOTHING, status: int = 0) -> Cost:
    """One run, which must end with `status`."""
    with stdin.open("rb") as given, stdout.open("wb") as printed, tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdin=given, stdout=printed, stderr=log)
        _, ending, usage = os.wait4(process.pid, 0)
        cost = Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
        process.returncode = os.waitstatus_to_exitcode(ending)
        if process.returncode != status:
            log.seek(0)
            sys.exit(f"{command[0]} ended with status {process.returncode}:\n{log.read()[-2000:]}")
    return cost


def measure(command: Sequence[object], output: Path, runs: int = 1) -> Cost:
    """The median time and the largest resident size, each run starting without `output` or dirty pages."""
    costs = []
    for _ in range(runs):
        output.unlink(missing_ok=True)
        os.sync()
        costs.append(cost_of(command))
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
