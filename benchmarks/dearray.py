"""Core detection on labelled overviews, as they are and altered: python benchmarks/dearray.py DATA/tma"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import histomsi

rng = np.random.default_rng(0)


def zoomed(image, centres, zoom):
    return cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA), centres * zoom, zoom


def turned(image, centres):
    turn = cv2.getRotationMatrix2D((512, 512), 20, 1) + np.array([(0, 0, 200), (0, 0, 200)])
    return cv2.warpAffine(image, turn, (1424, 1424), borderValue=(255,) * 3), centres @ turn[:, :2].T + turn[:, 2], 1


CHANGES = {
    "as given": lambda image, centres: (image, centres, 1),
    "half the size": lambda image, centres: zoomed(image, centres, 0.5),
    "twice the size": lambda image, centres: zoomed(image, centres, 2),
    "turned 20°": turned,
    "yellow glass": lambda image, centres: (image * (0.8, 0.95, 1), centres, 1),
    "40% paler": lambda image, centres: (image * 0.6 + 0.4 * 243, centres, 1),
    "noisy": lambda image, centres: (image + rng.normal(0, 2, image.shape), centres, 1),
}


def f1(counts):
    right, errors = counts.sum(axis=-2).T
    return 2 * right / (2 * right + errors)


def main(data: Path, scratch: Path) -> None:
    for change, apply in CHANGES.items():
        counts, seconds = [], []
        for name, truth in pd.read_csv(data / "cores.csv").groupby("image"):
            image, centres, zoom = apply(cv2.imread(data / name), truth[["x", "y"]].to_numpy())
            cv2.imwrite(scratch / "overview.png", np.clip(image, 0, 255).round().astype(np.uint8))
            start = time.process_time()
            cores = histomsi.dearray(scratch / "overview.png", scratch / "out").cores.query("present")
            seconds.append(time.process_time() - start)
            near = cdist(cores[["x", "y"]], centres) < truth["radius"].iloc[0] * zoom
            right = near[linear_sum_assignment(~near)].sum()
            counts.append((right, sum(near.shape) - 2 * right))
        resampled = f1(rng.choice(counts, (2000, len(counts))))
        low, high = np.quantile(resampled, (0.025, 0.975))
        print(
            f"{change}: F1 {f1(np.array(counts)):.3f} ({low:.3f} to {high:.3f}, resampling overviews); "
            f"{np.median(seconds):.1f} CPU seconds each, {max(seconds):.1f} at most"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
