"""Files from the Hugging Face hub. One that was fetched before needs no connection."""

from pathlib import Path

from histomsi.errors import InputError


def hub_file(hub_id: str, name: str, otherwise: str) -> Path:
    """`otherwise` says what a user with no connection can do."""
    import huggingface_hub
    from huggingface_hub import constants

    # Otherwise the request tells the hub which libraries are installed.
    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        cached = huggingface_hub.try_to_load_from_cache(hub_id, name)
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(hub_id, name))
    except OSError as error:
        raise InputError(
            f"{name} of {hub_id} couldn't be downloaded from huggingface.co. Connect once, or {otherwise}."
        ) from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before
