"""The PyTorch modules behind the encoders and the tissue filter. Both take uint8 tiles (n, height, width, 3)."""

import hashlib
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from histomsi.errors import InputError
from histomsi.networks.encoders import WEIGHTS, Checkpoint, Encoder
from histomsi.slides.layout import TILE_PX


class TileEncoder(torch.nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, encoder: Encoder, pixels: int = TILE_PX) -> None:
        super().__init__()
        self.backbone = load_backbone(encoder.checkpoint)
        if pixels != TILE_PX:
            self.backbone.set_input_size(img_size=pixels)
        self.blocks = [block - 1 for block in encoder.blocks]
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1))

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        pixels = (tiles.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if not self.blocks:
            return self.backbone(pixels)
        outputs = self.backbone.forward_intermediates(
            pixels,
            indices=self.blocks,
            return_prefix_tokens=True,
            norm=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return torch.cat([part for patches, prefix in outputs for part in (prefix[:, 0], patches.mean(1))], dim=1)


class QuarterEncoder(torch.nn.Module):
    """Features of the middle of each quarter of a tile, in one row."""

    def __init__(self, encoder: Encoder, crop_px: int, starts: tuple[int, int]) -> None:
        super().__init__()
        self.encoder = TileEncoder(encoder, crop_px)
        self.sides = [slice(start, start + crop_px) for start in starts]

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        crops = torch.stack([tiles[:, rows, columns] for rows in self.sides for columns in self.sides], dim=1)
        return self.encoder(crops.flatten(0, 1)).reshape(tiles.shape[0], -1)


def load_backbone(checkpoint: Checkpoint) -> Any:
    path = _download(checkpoint.source) if "/" in checkpoint.source else WEIGHTS / checkpoint.source
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != checkpoint.sha256:
            raise InputError(f"The weights in {path} aren't the expected ones. Delete the file, or reinstall histomsi.")
    weights = {name: tensor for name, tensor in load_file(path).items() if not name.startswith("fc.")}
    size: dict[str, Any] = {"img_size": TILE_PX} if "pos_embed" in weights else {}
    backbone = timm.create_model(checkpoint.architecture, num_classes=0, **size)
    backbone.load_state_dict(weights)
    return backbone


def _download(hub_id: str) -> Path:
    import huggingface_hub

    # Otherwise the request tells the hub which libraries are installed.
    before, huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = (
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY,
        True,
    )
    try:
        cached = huggingface_hub.try_to_load_from_cache(hub_id, "model.safetensors")
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(hub_id, "model.safetensors"))
    except OSError as error:
        raise InputError(
            f"{hub_id} couldn't be downloaded from huggingface.co. Connect once, or use the encoder dinov2-small, "
            "which ships with histomsi."
        ) from error
    finally:
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = before
