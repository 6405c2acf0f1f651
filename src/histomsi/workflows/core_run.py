"""TMA scans as input to the slide commands: each tumour core becomes a region of the patient in its map."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomsi.cohort.tables import read_table
from histomsi.cohort.text import counted, listing
from histomsi.errors import InputError, RegionError
from histomsi.progress import progress
from histomsi.reports.cores import core_table, for_page, summary, write_core_table
from histomsi.slides.mask import glass_colour
from histomsi.slides.regions import Region
from histomsi.slides.sources import Reading, SlideSource, TileSource
from histomsi.slides.tile_folders import ReadyCutTiles
from histomsi.slides.tma.core_regions import CoreRegion, is_of_refused_scan
from histomsi.slides.tma.core_tiles import CHECK_PICTURE, CoreTiles, NoTiles, OpenScans, Scan
from histomsi.slides.tma.cores import Core
from histomsi.slides.tma.overview import read_overview
from histomsi.slides.tma.pairing import Scans, instructions_for
from histomsi.slides.tma.scans import Instructions, dearray_overview
from histomsi.workflows.core_accounts import TABLE, is_our_table
from histomsi.workflows.dearray import ScanFiles, is_among
from histomsi.workflows.output import refuse_to_overwrite
from histomsi.workflows.record import RunRecord

MOST_SHOWN_SCANS = 30
MISSING = RegionError("core missing", CHECK_PICTURE)


def dearray_scans(
    regions: Sequence[Region], options: Mapping[str, Any], reading: Reading, out: Path, record: RunRecord
) -> list[Region]:
    """The regions, with each scan that has a map replaced by its tumour cores."""
    scans = {region.name: region.path for region in regions if region.path and _may_be_scan(region)}
    if not scans:
        raise InputError("--map, --cores, --origin and --flip apply to the scans of TMAs, and no INPUT is one.")
    given = instructions_for(
        Scans(scans), options.get("map"), options.get("cores"), options.get("origin"), bool(options.get("flip"))
    )
    if nameless := [name for name, own in given.items() if not own.patients]:
        raise InputError(f"No patient has a tumour core on {listing(nameless)}. Give its map with --map.")
    files = {name: ScanFiles(out / "previews", name, own) for name, own in given.items()}
    for scan_files in files.values():
        scan_files.refuse_others()
    if any(is_among(out / TABLE, own) for own in given.values()):
        raise InputError(f"This run would overwrite {out / TABLE}, which it reads. Give another -o.")
    refuse_to_overwrite(path for path in [out / TABLE] if path.exists() and not is_our_table(path))
    found, tables, readers = [region for region in regions if region.name not in given], [], OpenScans(reading.mpp)
    with progress("Finding cores", len(given)) as advance:
        for region in (region for region in regions if region.name in given):
            own = given[region.name]
            try:
                cores, table = _cores_of(region, own, files[region.name], reading, readers, record)
                tables.append(table)
            except RegionError as error:
                cores = [
                    _region(region, name, patient, NoTiles(error), is_scan_refused=True)
                    for name, patient in own.patients.items()
                ]
                record.skip(region.name, region.path, error)
            found += cores
            advance(1)
    names = Counter(region.name.casefold() for region in found)
    if clashing := [region.name for region in found if names[region.name.casefold()] > 1]:
        raise InputError(f"Several cores or slides would be called {clashing[0]!r}. Rename one of the scans.")
    if all(map(is_of_refused_scan, found)):
        raise InputError(" ".join(f"{entry.name}: {entry.cause}. {entry.remedy}." for entry in record.skipped[:3]))
    _write_table(tables, out / TABLE, keeps_earlier=record.command in {"tile", "embed"})
    return found


def _may_be_scan(region: Region) -> bool:
    is_one_image = isinstance(region.source, ReadyCutTiles) and region.path and region.path.is_file()
    return bool(isinstance(region.source, SlideSource) or is_one_image)


def _cores_of(
    region: Region, given: Instructions, files: ScanFiles, reading: Reading, readers: OpenScans, record: RunRecord
) -> tuple[list[Region], pd.DataFrame]:
    assert region.path
    source = region.source if isinstance(region.source, SlideSource) else SlideSource(region.path, region.name, reading)
    overview = read_overview(region.path)
    found = dearray_overview(overview, region.name, given)
    files.write(overview, found, region.path.name)
    if len(record.arrays) < MOST_SHOWN_SCANS:
        record.arrays[region.name] = for_page(files.picture)
    if found.error:
        raise RegionError(found.error.cause, f"{found.error.remedy}. See {files.picture}")
    present = [core for core in found.cores if core.present]
    circles = np.array([(core.x, core.y, core.diameter / 2) for core in present])
    colour = tuple(glass_colour(overview.image).tolist())
    scan = Scan(region.path, source.identity(), source.roi(), colour, circles, readers)
    scan.require_plausible_scale()

    def core_region(core: Core) -> Region:
        tiles = CoreTiles(scan, present.index(core)) if core.present else NoTiles(MISSING)
        return _region(region, core.name, core.patient, tiles)

    cores = {core.name: core_region(core) for core in found.cores if core.entry and core.entry.kind == "tumour"}
    others = Counter(core.entry.kind for core in present if core.entry and core.name not in cores)
    left_out = " and ".join(counted(count, f"{kind} core") for kind, count in others.items())
    how = f", read with {found.orientation}" if found.orientation else ""
    record.note(f"{region.name}: {summary(found.cores)}{how}{f'; left out {left_out}' * bool(others)}.", *found.notes)
    slides = [cores[core.name].name if core.name in cores else "" for core in found.cores]
    return list(cores.values()), core_table(found.cores, region.name).assign(slide=slides)


def _region(scan: Region, core: str, patient: str, tiles: TileSource, *, is_scan_refused: bool = False) -> Region:
    name = scan.name + "_" + re.sub(r"[^\w-]", "_", core)[:20]
    return CoreRegion(name, scan.path, tiles, None, patient, scan.name, is_scan_refused)


def _write_table(tables: list[pd.DataFrame], path: Path, *, keeps_earlier: bool) -> None:
    """Tiles and features of earlier runs stay in their folder, so the table must go on telling the truth of them."""
    if not tables:
        return
    table = pd.concat(tables)
    if keeps_earlier and path.exists():
        earlier = read_table(path).astype({"x": float, "y": float, "diameter": float})
        earlier["present"] = earlier["present"] == "true"
        is_redone = earlier["glass"].isin(table["glass"])
        was = earlier[is_redone & earlier["present"] & (earlier["slide"] != "")]
        now = table[table["present"] & (table["slide"] != "")].set_index("slide").reindex(was["slide"])
        shifts = np.hypot(*(was[["x", "y"]].to_numpy() - now[["x", "y"]].to_numpy()).T)
        if moved := was["slide"][~(shifts < was["diameter"] / 2)].tolist():
            raise InputError(
                f"{path.parent} holds {listing(moved, 3)} from an earlier run, in which other cores had those names. "
                "Give another -o."
            )
        table = pd.concat([earlier[~is_redone], table])
    write_core_table(table, path)
