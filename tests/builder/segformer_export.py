"""Runs in the PyTorch environment: FOLDER PICTURE

Saves a SegFormer of the smallest published size with random weights, in FOLDER/segformer. Also
saves its input and its processor's own classes for the picture, in FOLDER/segformer.npz.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

folder, picture = Path(sys.argv[1]), Image.open(sys.argv[2]).convert("RGB")
torch.manual_seed(0)
names = {index: f"thing {index}" for index in range(150)}
model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(id2label=names))
processor = transformers.SegformerImageProcessorPil()
given = processor(picture, return_tensors="pt")["pixel_values"]
with torch.no_grad():
    # Only its coarser stages are read, so that it has regions as a trained one does, and not noise.
    model.decode_head.linear_fuse.weight[:, 256:] = 0
    model.decode_head.batch_norm.momentum = 1.0
    model.train()(given)
    (found,) = processor.post_process_semantic_segmentation(
        model.eval()(given), [picture.size[::-1]]
    )
for it in (model, processor):
    it.save_pretrained(folder / "segformer")
np.savez(folder / "segformer.npz", input=given.numpy(), classes=found.numpy())
