"""The command that lists the encoders."""

from rich.console import Console
from rich.table import Column, Table

import histomsi
from histomsi.cli.commands import app
from histomsi.cli.messages import say


@app.command()
def encoders() -> None:
    """List the tile encoders, with their size, licence and gate."""
    numbers = (Column(header, justify="right") for header in ("Parameters", "Download", "Features"))
    table = Table(Column("Name", no_wrap=True), *numbers, "Licence", "Gated", box=None, pad_edge=False)
    rows = histomsi.encoders().to_dict("records")
    for row in rows:
        millions = row["million_parameters"]
        download = f"{4 * millions:,} MB" if "/" in row["source"] else "none"
        gate = "yes" if row["gated"] else "no"
        table.add_row(row["name"], f"{millions:,} M", download, f"{row['features']:,}", row["licence"], gate)
    Console(markup=False, highlight=False).print(table)
    say("")
    say("Any timm name, Hugging Face id or local folder works too.")
    say("For a gated one, accept its terms on its page, then run `hf auth login`:")
    for row in rows:
        if row["gated"]:
            say(f"  {row['name']:15}https://huggingface.co/{row['source']}")
