"""The output folder of a run."""

import json
from pathlib import Path

from histomsi.errors import InputError

FINGERPRINTS = "fingerprints.safetensors"
REPORTING_COMMANDS = {"train", "predict", "evaluate", "calibrate", "audit"}


def claim_folder(out: str | Path, command: str) -> Path:
    """Make the folder. A command may be run into it again, but may not overwrite another command's results."""
    folder = Path(out).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"-o needs a folder, and {folder} is a file.")
    try:
        earlier = json.loads((folder / "run.json").read_bytes())["command"]
    except (OSError, ValueError, LookupError, TypeError):
        earlier = None
    if earlier in REPORTING_COMMANDS - {command}:
        raise InputError(f"{folder} holds the results of {earlier}, which {command} would overwrite. Give another -o.")
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(".*.partial"):  # from a run that was killed
        leftover.unlink()
    return folder
