"""Time and memory of the commands on synthetic cohorts of a usual size, and of ten times that or more."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from standard_job import measure

from histomsi.slides.synthetic import draw_tissue, write_slide

# Arrays of features go through the Python API. They count towards its memory.
ON_FEATURES = """
import numpy as np, histomsi
rng = np.random.default_rng(0)
bags = {{f"p{{index}}": rng.standard_normal((20, 1536), np.float32).astype(np.float16) for index in range({patients})}}
histomsi.{function}(bags, {out!r}, clinical={table!r}, target="msi")
"""


def cohort(patients: int, path: Path) -> str:
    rng = np.random.default_rng(0)
    labels = rng.random(patients) < 0.15
    columns = {"msi": labels.astype(int), "score": rng.beta(1 + labels, 3), "site": rng.integers(9, size=patients)}
    pd.DataFrame({"patient": [f"p{index}" for index in range(patients)], **columns}).to_csv(path, index=False)
    return str(path)


def show(job: str, *arguments: object) -> None:
    _, seconds, peak = measure([sys.executable, *map(str, arguments)], {})
    print(f"| {job} | {seconds:.1f} | {peak:.0f} |", flush=True)


def main(folder: Path) -> None:
    print("| Job | Seconds | Peak MB |\n|---|---|---|")
    for patients in (1000, 100_000):
        table, out = cohort(patients, folder / "scores.csv"), folder / f"evaluate{patients}"
        show(f"`evaluate`, {patients:,} patients", "-m", "histomsi", "evaluate", table, "-o", out)
    for function in ("train", "audit"):
        for patients in (250, 2500):
            table, out = cohort(patients, folder / "clinical.csv"), str(folder / f"{function}{patients}")
            script = ON_FEATURES.format(patients=patients, function=function, out=out, table=table)
            show(f"`{function}`, features of {patients:,} patients with 20 tiles", "-c", script)
    rng = np.random.default_rng(0)
    for slides in (50, 500):
        inputs = folder / f"slides{slides}"
        for index in range(slides):
            write_slide(inputs / f"{index}.tiff", draw_tissue(448, 448, 800, rng))
        arguments = ["predict", inputs, "--keep", "all", "-o", folder / f"predict{slides}"]
        show(f"`predict --keep all`, {slides} slides of 4 tiles", "-m", "histomsi", *arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
