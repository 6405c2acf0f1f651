"""Rebuild the starter MSI model, and print its cross-validated figures.

python starters/build_msi_model.py ../shared/data RUN_FOLDER
"""

import sys
from pathlib import Path

import histomsi
from histomsi.methods.model import STARTER_MODEL

ABOUT = (
    "It learned from 2,639 tumour tiles of 245 TCGA patients, 38 of them MSI (Kather et al. 2019, CC BY 4.0). "
    "That is very little, and it has been tested only within TCGA."
)


def main(data: Path, out: Path) -> None:
    cohort = {"clinical": data / "tcga/clinical.csv", "target": "msi", "use": ["age", "sex", "side"]}
    cohort |= {"store": out / "store", "title": "Starter MSI model", "about": ABOUT, "settings": {"views": 6}}
    for name, group in {"by-patient": None, "by-site": "site"}.items():
        training = histomsi.train(data / "tcga/tiles", out / name, group=group, **cohort)
        if group is None:
            training.model.save(STARTER_MODEL)
        print(name, training.evaluation.table().round(3).to_string(index=False), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
