"""How much of the starter's AUROC comes from having chosen DINOv2's blocks on the same patients?

Here the blocks are chosen again inside each fold. For speed, there are no augmented views.

python starters/nested_block_choice.py ../shared/data RUN_FOLDER
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from histomsi.cohort.folds import make_folds
from histomsi.methods.linear import LinearMethod
from histomsi.methods.method import IMAGE, Cohort, Job, Workshop
from histomsi.methods.recipe import LinearRecipe
from histomsi.methods.tile_features import TileFeatures
from histomsi.networks.encoders import DINOV2_SMALL, ENCODERS, Encoder
from histomsi.slides.bags import Bag
from histomsi.stats.roc import auroc, auroc_interval
from histomsi.workflows.patients import Patients
from histomsi.workflows.record import RunRecord
from histomsi.workflows.slide_run import SlideRun
from histomsi.workflows.training_features import TrainingBags

BLOCKS = (4, 6, 8, 10, 12)
CHOICES = [(block,) for block in BLOCKS] + [(4, 6), (6, 8), (8, 10), (10, 12)]
BLOCK_WIDTH = 768


def with_blocks(bag: Bag, blocks: tuple[int, ...]) -> Bag:
    columns = np.repeat(np.isin(BLOCKS, blocks), BLOCK_WIDTH)
    return Bag(bag.patient, [replace(t, features=t.features()[:, columns].copy) for t in bag.usable])


def main(data: Path, out: Path) -> None:
    ENCODERS["every-block"] = Encoder(DINOV2_SMALL, BLOCKS)
    recipe = LinearRecipe(encoder="every-block", views=0)
    record = RunRecord("train", {}, [])
    run = SlideRun(data / "tcga/tiles", out, {}, record)
    patients = Patients.join(run.regions, data / "tcga/clinical.csv", {}, record)
    bags = TrainingBags.extract(run, patients, patients.names, recipe).bags
    labels = patients.labels("msi")[0].to_numpy()
    folds = make_folds(labels, 5, seed=0)
    inner, outer = np.zeros((len(CHOICES), 5)), np.zeros((len(CHOICES), len(bags)))
    for row, blocks in enumerate(CHOICES):
        own = [with_blocks(bag, blocks) for bag in bags]
        method = LinearMethod(recipe, Cohort(own, ["msi"], labels[:, None], np.empty((len(bags), 0))), Workshop())
        for fold in range(5):
            known, tested = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
            fitted = method.fit(Job(known, [0], [make_folds(labels[known], 5, seed=1)], 0, lambda done: None))
            evidence = fitted.held_out[:, 0, IMAGE]
            inner[row, fold] = auroc(labels[known], evidence)
            held_out = np.array([fitted.scorer.score_tiles(TileFeatures.of(own[index])).mean() for index in tested])
            outer[row, tested] = (held_out - evidence.mean()) / evidence.std()
        print(blocks, auroc_interval(labels, outer[row]))
    chosen = inner.argmax(axis=0)
    nested = auroc_interval(labels, outer[chosen[folds], np.arange(len(bags))])
    print("chosen within folds", [CHOICES[row] for row in chosen], nested)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
