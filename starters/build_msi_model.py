"""Rebuild the starter MSI model, and print its cross-validated figures.

python starters/build_msi_model.py ../shared/data RUN_FOLDER
"""

import sys
from pathlib import Path

import histomsi
from histomsi.methods.model import STARTER_MODEL
from histomsi.workflows.fitting import Training

ABOUT = (
    "It learned from 2,639 tumour tiles of 245 TCGA patients, 38 of them MSI (Kather et al. 2019, CC BY 4.0). "
    "That is very little, and it has been tested only within TCGA. With hospitals held out, its AUROC from the image "
    "is {0.value:.2f} ({0.low:.2f} to {0.high:.2f}): expect that at a new laboratory."
)


def main(data: Path, out: Path) -> None:
    def train(name: str, **options: str) -> Training:
        training = histomsi.train(
            data / "tcga/tiles",
            out / name,
            clinical=data / "tcga/clinical.csv",
            target="msi",
            use=["age", "sex", "side"],
            settings={"views": 6},
            store=out / "store",
            title="Starter MSI model",
            **options,
        )
        print(name, training.evaluation.table().round(3).to_string(index=False), sep="\n")
        for calibration in (training.model.predictors["msi"].image, training.model.predictors["msi"].combined):
            print(f"threshold {calibration.threshold:.3f}", calibration.sensitivity, calibration.specificity)
        return training

    at_new_sites = train("by-site", group="site").evaluation.metrics["msi"]["auroc_image"]
    train("by-patient", about=ABOUT.format(at_new_sites)).model.save(STARTER_MODEL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
