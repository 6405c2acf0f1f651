"""`histomsi encoders`: the encoders that have a name."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from histomsi.networks.encoders import ENCODERS
from histomsi.networks.published import PUBLISHED

if TYPE_CHECKING:
    import pandas as pd


def encoders() -> "pd.DataFrame":
    """A row for each: `name`, `million_parameters`, `features`, `licence`, `gated`, and its weights' `source`."""
    import pandas as pd

    pinned = {name: row.checkpoint.source for name, row in ENCODERS.items()}
    sources = {name: source if "/" in source else "ships with histomsi" for name, source in pinned.items()}
    sources |= {name: row.source for name, row in PUBLISHED.items()}
    facts = {name: row.facts for name, row in (ENCODERS | PUBLISHED).items()}
    return pd.DataFrame({"name": name, **asdict(own), "source": sources[name]} for name, own in facts.items() if own)
