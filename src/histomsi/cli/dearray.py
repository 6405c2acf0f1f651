"""The dearray command."""

from pathlib import Path
from typing import Annotated

import typer

import histomsi
from histomsi.cli.commands import app
from histomsi.cli.messages import say
from histomsi.cli.options import ORIGIN_HELP, Flip, Out, given, option


@app.command()
def dearray(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="A TMA's scan, or an overview of it.")],
    out: Out,
    map: Annotated[str | None, option("The laboratory's map: CSV, xlsx or .qpmap.", "SHEET", "TMAs")] = None,
    origin: Annotated[str | None, option(ORIGIN_HELP, "CORNER", "TMAs")] = None,
    flip: Flip = None,
    cores: Annotated[Path | None, option("Cores corrected in QuPath: .qptma or GeoJSON.", "FILE", "TMAs")] = None,
) -> None:
    """Find the cores of a tissue microarray, and join them to its map."""
    result = histomsi.dearray(**given(locals()))
    say(f"{result.summary}.")
    if result.orientation:
        say(f"Read with {result.orientation}: {result.orientation.in_words()}.")
    say(f"Cores: {out / 'cores.csv'}. Check them in {result.picture}")
