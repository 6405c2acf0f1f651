"""Feature files and their neighbours, laid out as STAMP, TRIDENT and CLAM write them, and a model as timm does."""

import json

import h5py
import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

TRIDENT_TILES = "20x_256px_0px_overlap"
TINY = {"embed_dim": 32, "depth": 3, "num_heads": 2}


def grid(count, step):
    return np.column_stack(np.divmod(np.arange(count), 3)) * step


def save_h5(path, attrs=None, **datasets):
    """A dataset may be a pair of its values and its attributes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs or {})
        for name, dataset in datasets.items():
            values, own = dataset if isinstance(dataset, tuple) else (dataset, {})
            file.create_dataset(name, data=values).attrs.update(own)
    return path


def save_pt(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def save_pictures(name, *folders):
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "pink").save(folder / f"{name}.jpg")


def stamp(root, name, values, extractor="virchow2", **changes):
    attrs = {"stamp_version": "2.5.0", "extractor": extractor, "unit": "um", "tile_size_um": 256.0, "tile_size_px": 224}
    folder = root / f"{extractor}-0a1b2c3d"
    save_pictures(name, folder)
    coords = grid(len(values), 256).astype(np.float32)
    attrs |= {"code_hash": "0a1b2c3d", "feat_type": "tile"} | changes
    return save_h5(folder / f"{name}.h5", attrs, feats=values.astype(np.float16), coords=coords)


def stamp_2_0(root, name, values):
    attrs = {"stamp_version": "2.0.0", "extractor": "ctranspath", "unit": "um", "tile_size": 128.0}
    return save_h5(root / f"{name}.h5", attrs, feats=values, coords=grid(len(values), 128.0))


def stamp_1(root, name, values):
    attrs = {"extractor": "STAMP-extract-1.1.1_mahmood-uni-56ef09b4"}
    path = root / "STAMP_macenko_mahmood-uni-56ef09b4" / f"{name}.h5"
    return save_h5(path, attrs, feats=values, coords=grid(len(values), 224), augmented=np.zeros(len(values), bool))


def trident(root, name, values, encoder="uni_v1", magnification=20, pixels=256):
    tiles = root / f"{magnification}x_{pixels}px_0px_overlap"
    save_pictures(name, root / "thumbnails", root / "contours", tiles / "visualization")
    (root / "contours_geojson").mkdir(exist_ok=True)
    (root / "contours_geojson" / f"{name}.geojson").write_text("{}")
    step = pixels * 40 // magnification
    stated = {"patch_size": pixels, "patch_size_level0": step, "name": name, "overlap": 0}
    coords = grid(len(values), step), stated | {"level0_magnification": 40, "target_magnification": magnification}
    save_h5(tiles / "patches" / f"{name}_patches.h5", coords=coords)
    return save_h5(tiles / f"features_{encoder}" / f"{name}.h5", features=(values, {"encoder": encoder}), coords=coords)


def trident_pt(root, name, values):
    return save_pt(root / TRIDENT_TILES / "features_uni_v1" / f"{name}.pt", values)


def clam_pt(root, name, values):
    return save_pt(root / "pt_files" / f"{name}.pt", torch.from_numpy(values))


def clam(root, name, values):
    coords = grid(len(values), 512).astype(np.int32)
    save_pictures(name, root / "masks", root / "stitches")
    save_h5(root / "patches" / f"{name}.h5", coords=(coords, {"patch_size": 512, "patch_level": 0}))
    clam_pt(root, name, values)
    return save_h5(root / "h5_files" / f"{name}.h5", features=values, coords=coords)


def npy(root, name, values):
    root.mkdir(parents=True, exist_ok=True)
    np.save(root / f"{name}.npy", values)
    return root / f"{name}.npy"


def save_timm(folder, architecture="vit_tiny_patch16_224", seed=0, settings=TINY, **layers):
    torch.manual_seed(seed)
    model = timm.create_model(architecture, **settings, **layers).eval()
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    stated = {"mean": [0.7, 0.6, 0.7], "std": [0.2, 0.3, 0.2]}
    (folder / "config.json").write_text(
        json.dumps({"architecture": architecture, "model_args": settings, "pretrained_cfg": stated})
    )
    return model
