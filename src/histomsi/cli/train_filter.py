"""`histomsi train-filter`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import histomsi
from histomsi.cli.commands import app
from histomsi.cli.messages import finish, say
from histomsi.cli.options import Out, Seed, assignments, given, option, speed_options, with_options


@app.command()
@with_options(speed_options)
def train_filter(
    tiles: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A folder of tiles for each class, as in NCT-CRC-HE-100K.")
    ],
    out: Out,
    test: Annotated[Path | None, option("Other patients' tiles, laid out the same way.", "FOLDER")] = None,
    mpp: Annotated[float | None, option("The tiles' µm per pixel. Default: 0.5.", "X")] = None,
    settings: Annotated[
        list[str] | None, option("Such as depth=tuned or encoder=uni.", "KEY=VALUE", None, "--set")
    ] = None,
    seed: Seed = 0,
    **shared: Any,
) -> None:
    """Train a tissue classifier, for --filter or as an encoder to start from."""
    result = histomsi.train_filter(**given(locals(), settings=assignments("set", settings)))
    for name, metrics in result.metrics.items():
        metric, share = next(iter(metrics.items()))
        say(f"{name}: {metric} {share.value:.3f} ({share.low:.3f} to {share.high:.3f})".replace("nan", "undefined"))
    finish(result.record, f"Filter: {result.model}. Report: {result.report}")
