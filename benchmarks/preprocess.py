"""A 1080p frame to a model's input, beside the usual ways of doing it. One thread."""

from functools import partial

import cv2
import cykooz_resizer as fir
import numpy as np
import simplejpeg
import skimage.data
from PIL import Image

from benchmarks.timing import interleaved_medians
from edgefleet import Preprocessor
from edgefleet_targets.preprocess import available_kernels
from edgefleet_targets.probe import probe_cpu

ROUNDS = 300
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CROP = {"size": (224, 224), "resize": "crop", "crop_fraction": 0.875, "mean": MEAN, "std": STD}
CROPPED = np.s_[68:1013, 489:1434]
OURS = "Edgefleet"

BLOB = cv2.dnn.Image2BlobParams()
BLOB.mean, BLOB.scalefactor = (MEAN * 255).tolist(), (1 / (STD * 255)).tolist()


def normalise(pixels):
    """OpenCV's, which is the fastest that a script has."""
    return cv2.dnn.blobFromImageWithParams(pixels, BLOB)


def rgb_to_crop(frame):
    ours = Preprocessor(**CROP)
    slower = {name: Preprocessor(**CROP, kernel=name) for name in available_kernels()[1:]}

    def pillow():
        small = Image.fromarray(frame).resize((455, 256), Image.Resampling.BILINEAR)
        pixels = np.asarray(small.crop((116, 16, 340, 240)), np.float32)
        return np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None])

    # The resizer gets every advantage: the frame is already in its type, and its objects are kept.
    source = fir.ImageData(1920, 1080, fir.PixelType.U8x3, frame.tobytes())
    small, resizer, x, y = (
        fir.ImageData(224, 224, fir.PixelType.U8x3),
        fir.Resizer(),
        1920 / 455,
        1080 / 256,
    )
    options = fir.ResizeOptions(
        fir.ResizeAlg.convolution(fir.FilterType.bilinear),
        crop_box=fir.CropBox(116 * x, 16 * y, 224 * x, 224 * y),
    )

    def cykooz():
        resizer.resize(source, small, options)
        return normalise(np.frombuffer(small.get_buffer(), np.uint8).reshape(224, 224, 3))

    return {
        OURS: lambda: ours(frame),
        "Pillow and NumPy": pillow,
        "cykooz.resizer, normalised": cykooz,
        "A copy of the cropped pixels": lambda: frame[CROPPED].copy(),
        **{f"Edgefleet's {name} kernels": partial(it, frame) for name, it in slower.items()},
    }


def yuv_to_crop(frame, pixel_format):
    ours = Preprocessor(**CROP)
    code = cv2.COLOR_RGB2YUV_YUYV if pixel_format == "yuyv" else cv2.COLOR_RGB2YUV_I420
    yuv = cv2.cvtColor(frame, code)
    if pixel_format == "nv12":
        yuv[1080:] = yuv[1080:].reshape(2, -1).T.reshape(540, 1920).copy()
    back = getattr(cv2, f"COLOR_YUV2RGB_{pixel_format.upper()}")

    def opencv():
        rgb = cv2.cvtColor(yuv, back)[CROPPED]
        return normalise(cv2.resize(rgb, (224, 224), interpolation=cv2.INTER_AREA))

    return {OURS: lambda: ours(yuv, pixel_format), "OpenCV cvtColor and INTER_AREA": opencv}


def bgr_to_letterbox(frame):
    ours = Preprocessor(size=(640, 640), resize="letterbox", filter="linear")

    def opencv():
        small = cv2.resize(frame, (640, 360), interpolation=cv2.INTER_LINEAR)
        padded = cv2.copyMakeBorder(small, 140, 140, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
        return cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True)

    return {OURS: lambda: ours(frame, "bgr"), "OpenCV resize, pad and blob": opencv}


def jpeg_to_crop(frame):
    ours, scaled = Preprocessor(**CROP), Preprocessor(**CROP, scaled_jpeg=True)
    data = simplejpeg.encode_jpeg(frame, quality=90, colorsubsampling="420")
    return {
        OURS: lambda: ours(data),
        "libjpeg-turbo's decode alone": lambda: simplejpeg.decode_jpeg(data),
        "Edgefleet, with scaled_jpeg": lambda: scaled(data),
    }


def report(title, methods, level):
    """`level` is one pixel level in the tensor's units."""
    print(f"\n{title}\n{'':34}{'ms':>8}{'times ours':>12}{'mean difference, levels':>26}")
    medians = interleaved_medians(methods, ROUNDS)
    for name, ms in medians.items():
        theirs, ours = methods[name](), methods[OURS]()
        difference = (
            f"{np.abs(theirs - ours).mean() / level:26.2f}" if theirs.shape == ours.shape else ""
        )
        print(f"{name:34}{ms:8.3f}{ms / medians[OURS]:12.2f}{difference}")


def main():
    cv2.setNumThreads(1)
    frame = np.array(Image.fromarray(skimage.data.coffee()).resize((1920, 1080)))
    print(f"{probe_cpu().cpu_model}, {Preprocessor(**CROP).kernel} kernels, {ROUNDS} rounds")
    level = 1 / 255 / STD.mean()
    report("RGB to a 224 crop, antialiased", rgb_to_crop(frame), level)
    for pixel_format in ("nv12", "i420", "yuyv"):
        report(f"{pixel_format.upper()} to a 224 crop", yuv_to_crop(frame, pixel_format), level)
    report("BGR to a 640 letterbox, linear", bgr_to_letterbox(frame), 1 / 255)
    report("JPEG to a 224 crop", jpeg_to_crop(frame), level)


if __name__ == "__main__":
    main()
