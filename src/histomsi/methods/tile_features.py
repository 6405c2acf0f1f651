"""A patient's tiles as a scorer sees them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from histomsi.slides.bags import Bag, RegionTiles
from histomsi.slides.preprocessing import distance_from_usual

# The rows for one field of one region, in chunks, given the number of a view or 0.
TileInputs = Callable[[RegionTiles, int], Iterable[np.ndarray]]


def stored_features(part: RegionTiles, view: int) -> Iterator[np.ndarray]:
    yield from [part.features()] if not view else (own.features() for own in part.views if own.number == view)


@dataclass(frozen=True)
class TileIndex:
    """A row for each of a patient's tiles."""

    variants: np.ndarray  # where its features are: plain, then in each view. A tile with no view repeats the first.
    fields: np.ndarray
    regions: np.ndarray  # indices into the bag's usable regions
    keys: np.ndarray  # of its content, so that no draw depends on the order of the tiles

    @classmethod
    def of(cls, bag: Bag, views: Collection[int], inputs: TileInputs, put: Callable[[np.ndarray], object]) -> Self:
        """Index a bag, while its rows go to `put` in order."""
        columns: list[tuple[np.ndarray, ...]] = []
        stored = 0
        for region, tiles in enumerate(bag.usable):
            for part in tiles.all_fields:
                count = len(part.kept)
                variants = np.repeat(stored + np.arange(count, dtype=np.int32)[:, None], 1 + len(views), axis=1)
                for column, view in enumerate([0, *views]):
                    start = stored
                    for chunk in inputs(part, view):
                        put(chunk)
                        stored += len(chunk)
                    variants[: stored - start, column] = np.arange(start, stored)
                field, key = np.full(count, part.layout.field_um, np.float32), part.fingerprints.sum(axis=1)
                columns.append((variants, field, np.full(count, region, np.int16), key))
        empty = (
            np.empty((0, 1 + len(views)), np.int32),
            np.empty(0, np.float32),
            np.empty(0, np.int16),
            np.empty(0, "<u8"),
        )
        return cls(*map(np.concatenate, zip(empty, *columns, strict=True)))

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    @property
    def at_main_field(self) -> np.ndarray:
        return self.fields == min(np.unique(self.fields).tolist(), key=distance_from_usual)

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """The tiles in a random order in which each field is as likely to come next, while it lasts."""
        order = np.argsort(self.keys, kind="stable")
        _, field, counts = np.unique(self.fields[order], return_inverse=True, return_counts=True)
        return order[np.argsort(rng.exponential(size=len(order)) * counts[field])]

    def any_variant(self, tiles: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.variants[tiles, rng.integers(self.variants.shape[1], size=tiles.shape)]


@dataclass(frozen=True)
class TileFeatures:
    rows: np.ndarray
    index: TileIndex

    @classmethod
    def of(cls, bag: Bag, views: Collection[int] = ()) -> Self:
        chunks: list[np.ndarray] = []
        index = TileIndex.of(bag, views, stored_features, chunks.append)
        return cls(np.concatenate(chunks, dtype=np.float32), index)

    @classmethod
    def of_rows(cls, rows: np.ndarray, field_um: float) -> Self:
        tiles = np.arange(len(rows))
        return cls(rows.astype(np.float32), TileIndex(tiles[:, None], np.full(len(rows), field_um), 0 * tiles, tiles))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, tiles: np.ndarray | slice) -> Self:
        return replace(self, index=self.index[tiles])

    @property
    def plain(self) -> np.ndarray:
        return self.rows[self.index.variants[:, 0]]

    def sample(self, count: int) -> Self:
        return self[self.index.shuffled(np.random.default_rng(0))[:count]]
