"""Runs in the tensorflow environment: FOLDER. Writes ResNet-18 in each form, from its weights.npz.

With KERAS_BACKEND=jax, that is a JAX export.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

folder = Path(sys.argv[1])
weights = np.load(folder / "weights.npz")


def conv(x, name, norm, stride=1):
    kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
    layer = layers.Conv2D(kernel.shape[3], len(kernel), stride, use_bias=False)
    x = layer(layers.ZeroPadding2D(len(kernel) // 2)(x) if len(kernel) > 1 else x)
    layer.set_weights([kernel])
    x = (layer := layers.BatchNormalization(epsilon=1e-5))(x)
    parts = ("weight", "bias", "running_mean", "running_var")
    layer.set_weights([weights[f"{norm}.{part}"] for part in parts])
    return x


def block(x, name, stride):
    y = layers.ReLU()(conv(x, f"{name}.conv1", f"{name}.bn1", stride))
    y = conv(y, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return layers.ReLU()(layers.Add()([x, y]))


image = keras.Input((224, 224, 3), name="image")
x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(conv(image, "conv1", "bn1", 2))))
for stage in (1, 2, 3, 4):
    x = block(block(x, f"layer{stage}.0", 1 if stage == 1 else 2), f"layer{stage}.1", 1)
logits = (head := layers.Dense(1000))(layers.GlobalAvgPool2D()(x))
head.set_weights([weights["fc.weight"].T, weights["fc.bias"]])
model = keras.Model(image, logits)

if keras.backend.backend() == "jax":
    import jax

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 224, 224, 3"), "float32")
    exported = jax.export.export(jax.jit(lambda given: model(given, training=False)))(shape)
    (folder / "model.jax").write_bytes(exported.serialize())
else:
    model.save(folder / "model.keras")
    model.save(folder / "model.h5")
    model.export(folder / "saved")
    coded = keras.Sequential([keras.Input((4,)), layers.Lambda(lambda x: x * 2), layers.Dense(3)])
    coded.save(folder / "lambda.keras")
    coded.save(folder / "lambda.h5")
