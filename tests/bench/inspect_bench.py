#!/usr/bin/env python3
"""Round trips, bytes and time of `lfmtool inspect`, behind a slow loopback Hub and on local files.

    tests/bench/inspect_bench.py --binary build/lfmtool

Where huggingface_hub is installed, its `get_safetensors_metadata` is timed on the same server. Its time leaves out
Python's start and imports; lfmtool's is the whole process. Times are medians.
"""

import argparse
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from inspect_hub import Hub, round_trips
from inspect_models import deepseek_v3, lfm_24b, write_gguf, write_shards

PEER = """
import time
from huggingface_hub import get_safetensors_metadata
start = time.perf_counter()
tensors = len(get_safetensors_metadata("bench/lfm-24b").weight_map)
print(time.perf_counter() - start, tensors)
"""


class Bench:
    def __init__(self, binary: Path, root: Path, latency: float, runs: int) -> None:
        self.binary, self.root, self.runs = binary, root, runs
        self.hub = Hub(root, latency)

    def run(self, command: list[str]) -> tuple[str, float, float]:
        """Output, wall seconds and CPU seconds, with an empty Hub cache and none of the user's Hub settings."""
        self.hub.requests = []
        with tempfile.TemporaryDirectory() as home:
            environment = {"PATH": os.environ["PATH"], "HF_ENDPOINT": self.hub.front.url, "HF_HOME": home}
            before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
            output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
            wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        return output, wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    def inspect(self, source: str, tensors: int) -> tuple[dict[str, Any], float, float]:
        runs = [self.run([str(self.binary), "inspect", source, "--json"]) for _ in range(self.runs)]
        report = json.loads(runs[-1][0])
        if report["tensor_count"] != tensors:
            sys.exit(f"{source}: inspect found {report['tensor_count']} tensors, not {tensors}")
        return report, statistics.median(run[1] for run in runs), statistics.median(run[2] for run in runs)

    def traffic(self) -> str:
        return f"{round_trips(self.hub.requests)} round trips, {len(self.hub.requests)} requests"

    def shards(self, tensors: int) -> None:
        report, wall, _ = self.inspect("bench/lfm-24b", tensors)
        print(f"ten shards: {wall:.3f} s, {self.traffic()}, {report['transfer']['bytes']:,} bytes")
        if importlib.util.find_spec("huggingface_hub") is None:
            print("  huggingface_hub is not installed, so there is no comparison")
            return
        runs = [self.run([sys.executable, "-c", PEER])[0].split() for _ in range(self.runs)]
        if int(runs[-1][1]) != tensors:
            sys.exit(f"huggingface_hub found {runs[-1][1]} tensors, not {tensors}")
        peer = statistics.median(float(run[0]) for run in runs)
        print(f"  get_safetensors_metadata: {peer:.3f} s, {self.traffic()}; {peer / wall:.1f} times as long")

    def gguf(self, megabytes: int) -> None:
        header = write_gguf(self.root / f"gguf-{megabytes}", megabytes * 1_000_000)
        report, wall, _ = self.inspect(f"bench/gguf-{megabytes}", 1)
        read, sent = report["transfer"]["bytes"] / header, sum(r.sent for r in self.hub.requests) / header
        print(f"GGUF, {megabytes} MB header: {wall:.3f} s, {self.traffic()}, {read:.2f}x read, {sent:.2f}x sent")

    def local(self, name: str, tensors: int) -> None:
        _, wall, cpu = self.inspect(str(self.root / name), tensors)
        print(f"local {name}, {tensors:,} tensors: {1000 * wall:.0f} ms, {1000 * cpu:.0f} ms of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("build/lfmtool"))
    parser.add_argument("--latency", type=float, default=100, help="milliseconds added to each response")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_shards(root / "lfm-24b", *lfm_24b(), count=10)
        write_shards(root / "deepseek-v3", *deepseek_v3(), count=163)
        bench = Bench(args.binary.resolve(), root, args.latency / 1000, args.runs)
        bench.shards(7610)
        for megabytes in (2, 8, 16):
            bench.gguf(megabytes)
        bench.local("lfm-24b", 7610)
        bench.local("deepseek-v3", 45395)


if __name__ == "__main__":
    main()
