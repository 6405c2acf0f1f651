"""Time the standard job, as whole processes, beside the peers.

The job: find the tissue in one slide, cut 256 µm tiles at 224 px, and run ResNet34 on each.
A peer is a command that takes the slide last and ends by printing JSON with its number of "tiles".
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

JOB = ["embed", "--encoder", "resnet34", "--field-um", "256", "--stain", "none", "--keep", "all", "--device", "cpu"]


@dataclass(frozen=True)
class Timing:
    tiles: int
    seconds: float
    peak_mb: float
    remark: str = ""


def measure(command: list[str], environment: dict[str, str]) -> tuple[str, float, float]:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{shlex.join(command)} failed:\n{errors.read()[-2000:]}")
        return output.read(), seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def time_ours(slide: Path, cache: str, precision: str = "auto") -> Timing:
    with tempfile.TemporaryDirectory() as out:  # an empty store each time
        command = [sys.executable, "-m", "histomsi", *JOB, str(slide), "--precision", precision, "-o", out]
        _, seconds, peak = measure(command, {"HISTOMSI_CACHE": cache})
        record = json.loads(Path(out, "run.json").read_text())
    return Timing(record["counts"]["tiles"], seconds, peak, record["networks"]["resnet34"])


def time_peer(slide: Path, command: str) -> Timing:
    printed, seconds, peak = measure([*shlex.split(command), str(slide)], {})
    return Timing(json.loads(printed.splitlines()[-1])["tiles"], seconds, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--large", type=Path, help="a slide of ten times the area, for histomsi alone")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    slide, peers = arguments.slide, dict(peer.split("=", 1) for peer in arguments.peer)

    with tempfile.TemporaryDirectory() as cache:
        timings = {"histomsi, first run": [time_ours(slide, cache)]}
        for _ in range(arguments.repeats):  # in turn, so that a busy moment falls on all alike
            timings.setdefault("histomsi", []).append(time_ours(slide, cache))
            timings.setdefault("histomsi --precision fp32", []).append(time_ours(slide, cache, "fp32"))
            for name, command in peers.items():
                timings.setdefault(name, []).append(time_peer(slide, command))
        if arguments.large:
            timings["histomsi, large slide"] = [time_ours(arguments.large, cache)]

    rates = {name: statistics.median(t.tiles / t.seconds for t in runs) for name, runs in timings.items()}
    fastest = max((rates[name] for name in peers), default=float("nan"))
    print("| Program | Tiles | Seconds (range) | Tiles/s | × fastest peer | Peak MB |\n|---|---|---|---|---|---|")
    for name, runs in timings.items():
        seconds = [run.seconds for run in runs]
        title = f"{name} ({runs[0].remark})" if runs[0].remark else name
        print(
            f"| {title} | {runs[0].tiles} "
            f"| {statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f}) "
            f"| {rates[name]:.1f} | {rates[name] / fastest:.1f} | {max(run.peak_mb for run in runs):.0f} |"
        )


if __name__ == "__main__":
    main()
