"""Compare stain estimates and normalised pixels with TIAToolbox's. Run it where both are installed.

python benchmarks/stain_agreement.py FOLDER_OF_IMAGES
"""

import sys
import time
from pathlib import Path

import cv2
import numpy as np
from tiatoolbox.tools.stainnorm import MacenkoNormalizer, VahadaneNormalizer

from histomsi.slides.stain import density_map, estimate_stains, restain


def main(folder: Path) -> None:
    images = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in sorted(folder.iterdir())]
    target, *tiles = (cv2.resize(image, (224, 224), interpolation=cv2.INTER_AREA) for image in images)
    for method, theirs in {"macenko": MacenkoNormalizer(), "vahadane": VahadaneNormalizer()}.items():
        np.random.seed(0)
        theirs.fit(target)
        rows = []
        for tile in tiles:
            if (stains := estimate_stains(tile, method)) is None:
                continue
            cosines = (stains.vectors * theirs.extractor.get_stain_matrix(tile)).sum(axis=1)
            matrix = density_map(stains, estimate_stains(target, method))
            start = time.perf_counter()
            ours = restain(tile, matrix)
            middle = time.perf_counter()
            expected = theirs.transform(tile.copy())
            times = 1000 * (middle - start), 1000 * (time.perf_counter() - middle)
            rows.append(
                [*np.degrees(np.arccos(cosines.clip(-1, 1))), np.abs(ours - expected.astype(int)).mean(), *times]
            )
        names = ["haematoxylin, degrees", "eosin, degrees", "pixels, of 255", "our ms a tile", "their ms a tile"]
        print(f"{method}, {len(rows)} images: median (quartiles)")
        for name, (low, median, high) in zip(names, np.quantile(rows, [0.25, 0.5, 0.75], axis=0).T, strict=True):
            print(f"  {name}: {median:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
