"""TIAToolbox's HoVer-Net on one field, for nuclei_speed.py. It runs in a Python that has TIAToolbox.

The weights are random, which costs the same. Their maps show no nuclei, so the post-processing gets the annotations'.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from tiatoolbox.models.architecture.hovernet import HoVerNet

INPUT_PX, OUTPUT_PX, PATCHES = 256, 164, 4

folder, threads = Path(sys.argv[1]), int(sys.argv[2])
torch.set_num_threads(threads)
torch.manual_seed(0)
field = np.load(folder / "field.npz")
patches = np.stack([field["pixels"][:INPUT_PX, OUTPUT_PX * step :][:, :INPUT_PX] for step in range(PATCHES)])
net = HoVerNet(num_types=6, mode="fast")
HoVerNet.infer_batch(net, torch.tensor(patches[:1]), device="cpu")
clocks = [(time.perf_counter(), time.process_time())]
nucleus, distances, _ = HoVerNet.infer_batch(net, torch.tensor(patches), device="cpu")
clocks.append((time.perf_counter(), time.process_time()))
net.postproc([field["maps"][..., :1], field["maps"][..., 1:3], field["maps"][..., :1]])
clocks.append((time.perf_counter(), time.process_time()))

torch.save(net.state_dict(), folder / "hovernet.pth")
seconds_per_px = np.diff(clocks, axis=0) / [[PATCHES * OUTPUT_PX**2], [field["pixels"].size / 3]]
np.savez(folder / "peer.npz", seconds=seconds_per_px, patch=patches[:1], maps=np.dstack([nucleus[0], distances[0]]))
