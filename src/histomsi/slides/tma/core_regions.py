"""The region that a core is, and what the later steps ask of a cohort of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from histomsi.slides.regions import Region
from histomsi.slides.tma.core_tiles import NoTiles

GLASS = "glass"  # the name of the bias, and of the column in cores.csv
NO_GLASS = "no TMA"


@dataclass(frozen=True)
class CoreRegion(Region):
    patient: str = ""
    glass: str = ""  # the name of its scan
    is_scan_refused: bool = False


def glasses_of(regions: Iterable[Region], owners: Mapping[str, str]) -> dict[str, list[str]]:
    """The glasses that hold each patient's tissue. Empty if there are no cores."""
    glasses: dict[str, set[str]] = defaultdict(set)
    for region in regions:
        if not isinstance(region, CoreRegion):
            glasses[owners[region.name]].add(NO_GLASS)
        elif not isinstance(region.source, NoTiles):
            # A name that is a number would be binned like an age.
            glasses[owners[region.name]].add(f"TMA {region.glass}" if region.glass.isdecimal() else region.glass)
    has_cores = any(own != {NO_GLASS} for own in glasses.values())
    return {patient: sorted(own) for patient, own in glasses.items()} if has_cores else {}


def linked_glasses(glasses: Mapping[str, list[str]]) -> dict[str, str]:
    """For each patient, one name for all the glasses that are joined by sharing patients."""
    groups: list[set[str]] = []
    for own in glasses.values():
        joined = [group for group in groups if not group.isdisjoint(own)]
        groups = [group for group in groups if group not in joined] + [set(own).union(*joined)]
    names = {glass: min(group) for group in groups for glass in group}
    return {patient: names[own[0]] for patient, own in glasses.items()}


def is_of_refused_scan(region: Region) -> bool:
    return isinstance(region, CoreRegion) and region.is_scan_refused
