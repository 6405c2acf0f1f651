"""Time an iteration of IDaRS beside a plain PyTorch loop of its Algorithm 1, on the same synthetic tiles."""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision import models, transforms

import histomsi
from histomsi.slides.synthetic import draw_tissue

SLIDES, TILES = 12, 50  # two thirds of the slides train, and a third validate
RANDOM, TOP, BATCH = 45, 5, 256


def cohort(folder: Path) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    for slide in range(SLIDES):
        (folder / f"s{slide}").mkdir(parents=True)
        for tile in range(TILES):
            cv2.imwrite(str(folder / f"s{slide}" / f"{tile}.jpg"), draw_tissue(224, 224, 400 + slide % 2 * 800, rng))
    return pd.DataFrame({"patient": [f"s{slide}" for slide in range(SLIDES)], "msi": ["MSS", "MSI-H"] * (SLIDES // 2)})


class Tiles(torch.utils.data.Dataset):
    def __init__(self, folder: Path, tiles: list[tuple[int, int]], *augmentations: object) -> None:
        self.folder, self.tiles = folder, tiles
        self.prepare = transforms.Compose([*augmentations, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        slide, tile = self.tiles[index]
        return self.prepare(Image.open(self.folder / f"s{slide}" / f"{tile}.jpg")), slide % 2


def plain_loop(folder: Path, device: str) -> tuple[float, float]:
    """The seconds of one iteration, and how many of them went on the pass that ranks the tiles."""
    network, rng = models.resnet34(num_classes=2).to(device), np.random.default_rng(0)
    optimiser = torch.optim.Adam(network.parameters(), 0.4e-4, weight_decay=0.4e-4)
    network(torch.zeros(2, 3, 224, 224, device=device)).sum().backward()  # warms up
    augmentations = transforms.RandomRotation(15), transforms.RandomHorizontalFlip(), transforms.RandomResizedCrop(224)

    @torch.no_grad()
    def probabilities(tiles: list[tuple[int, int]]) -> torch.Tensor:
        batches = torch.utils.data.DataLoader(Tiles(folder, tiles), BATCH)
        return torch.cat([network.eval()(pixels.to(device)).softmax(dim=1).cpu() for pixels, _ in batches])

    start = time.perf_counter()
    learners, validators = range(SLIDES * 2 // 3), range(SLIDES * 2 // 3, SLIDES)
    drawn = [(slide, tile) for slide in learners for tile in rng.choice(TILES, RANDOM + TOP, replace=False)]
    for pixels, labels in torch.utils.data.DataLoader(Tiles(folder, drawn, *augmentations), BATCH, shuffle=True):
        predicted, truth = network.train()(pixels.to(device)).softmax(dim=1), torch.eye(2)[labels].to(device)
        loss = -2 * truth * predicted.clamp(min=1e-7).log() - 3 * predicted * truth.clamp(min=1e-4).log()
        optimiser.zero_grad()
        loss.sum(dim=1).mean().backward()
        optimiser.step()
    ranking = time.perf_counter()
    probabilities(drawn).amax(dim=1).view(len(learners), -1).topk(TOP)
    ranking = time.perf_counter() - ranking
    scores = probabilities([(slide, tile) for slide in validators for tile in range(TILES)])[:, 1]
    roc_auc_score([slide % 2 for slide in validators], scores.view(-1, TILES).mean(dim=1))
    return time.perf_counter() - start, ranking


def main(folder: Path) -> None:
    tiles, device = folder / "tiles", "cuda" if torch.cuda.is_available() else "cpu"
    table = cohort(tiles)

    def seconds(depth: str, iterations: int, precision: str = "auto") -> dict[str, float]:
        settings = {"depth": depth, "iterations": iterations}
        options = {"target": "msi", "recipe": "idars", "folds": 0, "precision": precision, "device": device}
        return histomsi.train(tiles, folder / "run", clinical=table, settings=settings, **options).record.seconds

    plain, ranking = plain_loop(tiles, device)
    frozen = seconds("frozen", 30)
    times = {
        "Plain PyTorch": plain,
        "Plain PyTorch, less its ranking pass": plain - ranking,
        "histomsi, frozen, with a thirtieth of making the features": (frozen["features"] + frozen["fit"]) / 30,
    }
    # The difference between two runs leaves out what is done only once.
    for depth, precision, more in (
        ("tuned", "auto", 3),
        ("full", "auto", 1),
        *[("full", "fp32", 1)] * ("--fp32" in sys.argv),
    ):
        once, longer = (seconds(depth, iterations, precision)["fit"] for iterations in (1, 1 + more))
        times[f"histomsi, {depth}, precision {precision}"] = (longer - once) / more
    print("| Program | Seconds an iteration | × plain |\n|---|---|---|")
    for name, own in times.items():
        print(f"| {name} | {own:.2f} | {plain / own:.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
