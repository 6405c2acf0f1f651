"""`histomsi demo`: a small synthetic cohort, taken through `train` and `predict`."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from histomsi.cohort.tables import write_table
from histomsi.errors import InputError
from histomsi.files import write_text
from histomsi.progress import progress
from histomsi.slides.layout import TILE_PX
from histomsi.slides.synthetic import GLASS, draw_tissue, write_slide
from histomsi.workflows.fitting import Training
from histomsi.workflows.output import claim_folder
from histomsi.workflows.predict import Prediction, predict
from histomsi.workflows.train import train

TRAINING_PATIENTS = 36
NEW_PATIENTS = 6
ABOUT = (
    "Everything here is synthetic. The slides are drawn at random, with more lymphocytes in those called MSI, "
    "and the patients don't exist. The figures say nothing about real tissue."
)


@dataclass(frozen=True)
class Demo:
    training: Training
    prediction: Prediction


def demo(out: str | Path = "histomsi-demo") -> Demo:
    """Leave `out/report.html` for the new patients, and the cohort and the training run in folders beside it."""
    folder = claim_folder(out, "predict")
    cohort = folder / "synthetic-cohort"
    if any(folder.iterdir()) and not cohort.is_dir():
        raise InputError(f"{folder} isn't empty, and the demo needs a folder of its own. Give another -o.")
    cohort.mkdir(exist_ok=True)
    table = _make_cohort(cohort)
    # The tissue filter knows only real tissue.
    training = train(
        cohort / "training",
        folder / "training",
        clinical=table[:TRAINING_PATIENTS],
        target="msi",
        use=["age", "side"],
        settings={"keep": "all", "views": 1, "inner_repeats": 1},
        folds=4,
        title="Synthetic demo model",
        about=ABOUT,
    )
    assert isinstance(training, Training)
    return Demo(
        training, predict(cohort / "new", folder, model=training.model, clinical=table[TRAINING_PATIENTS:], explain=2)
    )


def _make_cohort(folder: Path) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    rows = []
    with progress("Drawing synthetic slides", TRAINING_PATIENTS + NEW_PATIENTS) as advance:
        for number in range(TRAINING_PATIENTS + NEW_PATIENTS):
            patient, is_msi, is_new = f"synthetic-{number + 1:02d}", number % 3 == 0, number >= TRAINING_PATIENTS
            image = _section(7 if is_new else 4, rng.lognormal(7.2 if is_msi else 6.0, 0.35), rng)
            path = folder / ("new" if is_new else "training") / f"{patient}.tiff"
            if not path.exists():  # the same as last time, and a new file would miss the store
                write_slide(path, image)
            side = "right" if rng.random() < (0.75 if is_msi else 0.35) else "left"
            rows.append((patient, "MSI-H" if is_msi else "MSS", round(rng.normal(70 if is_msi else 64, 10)), side))
            advance(1)
    table = pd.DataFrame(rows, columns=["patient", "msi", "age", "side"])
    write_table(table, folder / "clinical.csv")
    write_text(folder / "README.txt", ABOUT + "\n")
    return table


def _section(tiles_across: int, lymphocytes: float, rng: np.random.Generator) -> np.ndarray:
    width, height = tiles_across * TILE_PX, (tiles_across - 1) * TILE_PX
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    wobble = cv2.resize(rng.normal(0, 0.1, (4, 5)), (width, height), interpolation=cv2.INTER_CUBIC)
    image = draw_tissue(width, height, lymphocytes, rng)
    image[x**2 + y**2 + wobble > 0.85] = GLASS
    return image
