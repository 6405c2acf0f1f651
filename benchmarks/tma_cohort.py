"""Build a synthetic TMA cohort from real tumour tiles: PYTHONPATH=tests python benchmarks/tma_cohort.py DATA/tcga OUT

Each core is a mosaic of one patient's tiles. Every patient gives the same number, so that it can't tell their label.
"""

import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from made_up_arrays import draw, lay_out

from histomsi.slides.synthetic import write_slide

MPP, CORE_UM, TILE_UM = 0.5, 600, 256
GLASSES, SHAPE, TILES_EACH = 4, (4, 6), 5
BLANKS, CONTROL = [(0, 0), (0, 1), (3, 0)], (3, 5)

rng = np.random.default_rng(0)


def mosaic(tiles: dict, ids: np.ndarray, tint: np.ndarray, row: int, column: int, side: int) -> np.ndarray:
    own = tiles[ids[row, column]]
    across = -(-CORE_UM // TILE_UM)
    pieces = [np.rot90(cv2.imread(path, cv2.IMREAD_COLOR_RGB), rng.integers(4)) for path in rng.choice(own, across**2)]
    whole = np.vstack([np.hstack(pieces[start : start + across]) for start in range(0, across**2, across)])
    size = round(across * TILE_UM / MPP)
    return cv2.resize((243 * (whole / 255) ** tint).astype(np.uint8), (size, size), interpolation=cv2.INTER_CUBIC)[
        :side, :side
    ]


def main(data: Path, out: Path) -> None:
    tiles = {folder.name: sorted(folder.iterdir())[:TILES_EACH] for folder in sorted((data / "tiles").iterdir())}
    clinical = pd.read_csv(data / "clinical.csv", dtype=str)
    enough = clinical[clinical["patient"].map(lambda patient: len(tiles.get(patient, [])) == TILES_EACH)]
    count = GLASSES * (np.prod(SHAPE) - len(BLANKS) - 1) // 2
    chosen = pd.concat(
        [enough[enough["msi"].eq("MSS") == stable].sample(count // 2, random_state=0) for stable in (0, 1)]
    )
    tiles["control"] = tiles[enough["patient"][~enough["patient"].isin(chosen["patient"])].iloc[0]]
    # Two cores each, in a row: those at the end of a glass go on to the next.
    cores = iter(np.roll(np.repeat(rng.permutation(chosen["patient"].to_numpy()), 2), 1))
    (out / "maps").mkdir(parents=True, exist_ok=True)
    chosen.to_csv(out / "clinical.csv", index=False)
    for glass in range(GLASSES):
        ids = np.full(SHAPE, "", object)
        for cell in np.ndindex(SHAPE):
            ids[cell] = "" if cell in BLANKS else "control" if cell == CONTROL else next(cores)
        shape = {"diameter": CORE_UM / MPP, "pitch": (1.25, 1.25), "margin": 0.8, "tilt": rng.uniform(-5, 5)}
        array = lay_out(ids, rng, absent=[(1 + glass % 2, 1 + glass)], turns=glass, flip=glass == 2, **shape)
        image = draw(array, rng, torn=0.1, tissue=partial(mosaic, tiles, ids, rng.uniform(0.85, 1.15, 3)))
        write_slide(out / "scans" / f"tma{glass + 1}.tiff", image, MPP)
        array.write_map(out / "maps" / f"tma{glass + 1}.csv")
        print(f"tma{glass + 1}: --origin {array.origin}{' --flip' * array.flip}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
