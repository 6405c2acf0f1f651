"""Which map, corrected cores and origin belong to which scan. Nothing is paired by order or by guess."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from histomsi.cohort.text import header_key, listing
from histomsi.errors import InputError
from histomsi.slides.tma.corrections import QUPATH_SUFFIXES, DrawnCores, holds_cores, read_drawn_cores
from histomsi.slides.tma.map_files import NamedMap, read_maps
from histomsi.slides.tma.maps import TmaMap
from histomsi.slides.tma.orientation import possible_orientations
from histomsi.slides.tma.scans import Instructions

MAP_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".qpmap"}


class Scans:
    """The scans of a run, found by their names as people write them: in any case, with or without a suffix."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.names = list(paths)
        self._spellings = {name: (name, path.name, path.stem) for name, path in paths.items()}

    def named(self, text: str) -> str | None:
        for key in (str, header_key):
            if found := [name for name, own in self._spellings.items() if key(text) in map(key, own)]:
                if len(found) > 1:
                    raise InputError(f"{text!r} could be any of the scans {listing(found)}. Give one of those names.")
                return found[0]
        return None

    def of_file(self, path: Path) -> str | None:
        """tma1.csv, tma1.svs.csv and tma1_map.csv all belong to tma1.svs."""
        shorter = path.stem.casefold().removesuffix("map").removesuffix("cores").removeprefix("map").strip("_-. ")
        return self.named(path.stem) or (self.named(shorter) if shorter else None)

    def split(self, option: str, given: Any) -> Iterator[tuple[str | None, Any]]:
        """Each value of an option, with its scan if it was given as SCAN=VALUE or in a mapping."""
        values = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for value in given.items() if isinstance(given, Mapping) else values:
            if isinstance(value, str | Path) and "=" in str(value) and not Path(str(value).partition("#")[0]).exists():
                value = tuple(str(value).split("=", 1))
            if not isinstance(value, tuple):
                yield None, value
            elif scan := self.named(value[0]):
                yield scan, value[1]
            else:
                raise InputError(f"--{option} names the scan {value[0]!r}. The scans are {listing(self.names)}.")


def instructions_for(scans: Scans, maps: Any, cores: Any, origin: Any, flip: bool) -> dict[str, Instructions]:
    """For each scan that has a map or corrected cores."""
    sheets: dict[str, TmaMap] = {}
    drawn: dict[str, DrawnCores] = {}
    for option, given in (("map", maps), ("cores", cores)):
        for scan, source in scans.split(option, given):
            found = list(_paired(scans, scan, source, option))
            if not found:
                raise InputError(
                    f"--{option} {'' if isinstance(source, pd.DataFrame) else source} is named after none of the scans "
                    f"({listing(scans.names)}). Name each file, sheet or value of a glass column after its scan, or "
                    f"give --{option} SCAN=FILE for each."
                )
            for name, item in found:
                home: dict[str, Any] = sheets if isinstance(item, TmaMap) else drawn
                if (other := home.setdefault(name, item)) is not item:
                    raise InputError(f"Both {other.name} and {item.name} are for {name}. Give one of them.")
    origins: dict[str | None, str] = {}
    for scan, corner in scans.split("origin", origin):
        if origins.setdefault(scan, corner) != corner:
            raise InputError("A scan has one --origin. For several scans, give --origin SCAN=CORNER for each.")
    if (origins or flip) and not (sheets or drawn):
        raise InputError("--origin and --flip say how a map lies on its scan. Give the map with --map.")
    # --flip goes with the origin that all scans share. A scan with its own says so itself.
    if flip and origins and None not in origins and len(scans.names) > 1:
        raise InputError("--flip would mirror every scan. Mark the mirrored ones as --origin SCAN=CORNER,flip.")
    return {
        name: Instructions(
            sheets.get(name),
            drawn.get(name),
            possible_orientations(
                origins.get(name, origins.get(None)), flip and (name not in origins or len(scans.names) == 1)
            ),
        )
        for name in scans.names
        if name in sheets or name in drawn
    }


def _paired(scans: Scans, scan: str | None, source: Any, option: str) -> Iterator[tuple[str, TmaMap | DrawnCores]]:
    only = scan or (scans.names[0] if len(scans.names) == 1 else None)
    if isinstance(source, pd.DataFrame):
        yield from _chosen(scans, only, read_maps(source))
        return
    path = Path(source).expanduser()
    if path.is_dir():
        suffixes = QUPATH_SUFFIXES | (MAP_SUFFIXES if option == "map" else {".csv"})
        for file in sorted(path.iterdir()):
            is_hidden = file.name.startswith((".", "~$"))
            if (
                file.suffix.lower() in suffixes
                and not is_hidden
                and (own := scans.of_file(file))
                and scan in {None, own}
            ):
                yield from _paired(scans, own, file, option)
    elif option == "cores" or holds_cores(path):
        if own := only or scans.of_file(path):
            yield own, read_drawn_cores(path, own)
    else:
        yield from _chosen(scans, only or scans.of_file(path), read_maps(path))


def _chosen(scans: Scans, scan: str | None, maps: list[NamedMap]) -> Iterator[tuple[str, TmaMap]]:
    """The maps of a file that are for these scans. `scan` is the one that the whole file was given for."""
    owners = [scans.named(entry.glass) if entry.glass else None for entry in maps]
    if scan and len(maps) == 1 and owners[0] in {None, scan}:
        owners = [scan]
    elif scan and scan not in owners:
        raise InputError(
            f"None of {listing(entry.sheet.name for entry in maps)} is named after the scan {scan!r}. Name its sheet "
            "or its value in the glass column so, or choose a sheet as book.xlsx#Sheet."
        )
    yield from ((own, entry.sheet) for own, entry in zip(owners, maps, strict=True) if own and scan in {None, own})
