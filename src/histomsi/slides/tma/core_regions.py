"""The region that a core is, and what the later steps ask of a cohort of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from histomsi.slides.bags import RegionTiles
from histomsi.slides.pyramid import COPY_AGAIN
from histomsi.slides.regions import Region

GLASS = "glass"  # the name of the bias, and of the column in cores.csv


@dataclass(frozen=True)
class CoreRegion(Region):
    patient: str = ""
    glass: str = ""  # the name of its scan
    is_scan_refused: bool = False


def glasses_of(regions: Iterable[Region], owners: Mapping[str, str]) -> dict[str, Counter[str]]:
    """How many cores each patient has on each glass."""
    glasses: dict[str, Counter[str]] = defaultdict(Counter)
    for region in regions:
        if isinstance(region, CoreRegion):
            glasses[owners[region.name]][region.glass] += 1
    return dict(glasses)


def dropped_cores(results: Sequence[RegionTiles]) -> list[RegionTiles]:
    """Cores that gave nothing while their patient has another. Every TMA has some, so they fail no run."""
    cores = [(tiles, tiles.region.patient) for tiles in results if isinstance(tiles.region, CoreRegion)]
    served = {patient for tiles, patient in cores if not tiles.error}
    return [
        tiles
        for tiles, patient in cores
        if tiles.error
        and patient in served
        and tiles.error.remedy != COPY_AGAIN
        and not is_of_refused_scan(tiles.region)
    ]


def is_of_refused_scan(region: Region) -> bool:
    return isinstance(region, CoreRegion) and region.is_scan_refused
