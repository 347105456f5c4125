"""Translates the configuration of an image processor, or of timm, into the keys of `[input]`."""

import re
from typing import Any

Json = dict[str, Any]

# By Pillow's numbers. Lanczos, box and Hamming get the antialiased filter that is most like them.
FILTERS = {0: "linear", 1: "bicubic", 2: "bilinear", 3: "bicubic", 4: "bilinear", 5: "bilinear"}
# What a kind of processor does where its file is silent.
DEFAULTS: dict[str, Json] = {
    "beit": {"resample": 3, "do_center_crop": False},
    "convnext": {"resample": 3, "crop_pct": 0.875},
    "efficientnet": {"resample": 3, "do_center_crop": False, "include_top": True},
    "mobilevit": {"resample": 3, "do_normalize": False, "do_flip_channel_order": True},
    "poolformer": {"resample": 3, "crop_pct": 0.9},
    **{kind: {"resample": 3} for kind in ("bit", "clip", "deit", "levit", "siglip")},
    "rtdetr": {"do_normalize": False},
}
DETECTORS = re.compile(r"\w*detr|yolos")
DETECTOR_KEYS = re.compile(
    r"format|max_size|do_pad|do_convert_annotations|return_segmentation_masks"
)
UNDERSTOOD = re.compile(
    r"do_(resize|center_crop|rescale|normalize|flip_channel_order)|(crop_)?size|crop_pct|resample"
    r"|rescale_(factor|offset)|image_(mean|std)|include_top"
    # These change nothing in a classifier's or an encoder's pixels.
    r"|do_convert_rgb|(do_)?reduce_labels|default_to_square|(input_)?data_format|device|auto_map"
    r"|return_tensors|disable_grouping|\w*_type|processor_class|transformers_version|_\w*"
    r"|do_affine_transform|normalize_factor"  # How ViTPose cuts out a box, which `crop` does.
)


def read_processor(given: Json) -> tuple[Json, dict[str, str | None]]:
    """Returns the `[input]` keys, and the settings that they cannot express.

    Each such setting comes with the key by which a spec can override it.
    """
    name = given.get("image_processor_type") or given.get("feature_extractor_type") or ""
    kind = re.sub(r"(imageprocessor|featureextractor).*", "", name.lower())
    processor = DEFAULTS.get(kind, {}) | {key: it for key, it in given.items() if it is not None}
    if DETECTORS.fullmatch(kind):
        given = {key: it for key, it in given.items() if not DETECTOR_KEYS.fullmatch(key)}
        if size := processor.get("size"):  # They take any shape, so one is chosen and filled.
            processor["size"] = sides(size)
    unsupported: dict[str, str | None] = {
        key: None for key, value in given.items() if value and not UNDERSTOOD.fullmatch(key)
    }
    resample = processor.get("resample", 2)
    if resample == 0:
        unsupported["resample = 0, the nearest pixel"] = "filter"
    # RF-DETR's processor turns antialiasing off.
    settings = {"filter": "linear" if (kind, resample) == ("rfdetr", 2) else FILTERS[resample]}
    return settings | _geometry(processor, kind, unsupported) | _scaling(
        processor, unsupported
    ), unsupported


def read_timm(given: Json) -> tuple[Json, dict[str, str | None]]:
    """As `read_processor`, for timm's `pretrained_cfg`."""
    unsupported: dict[str, str | None] = {}
    mode, share = given.get("crop_mode") or "center", given.get("crop_pct") or 0.875
    if mode == "border" or share > 1 or (mode == "squash" and share < 1):
        unsupported[f"crop_mode = {mode} with crop_pct = {share}"] = "resize"
    name = given.get("interpolation") or "bicubic"
    settings = {
        "size": given["input_size"][1:],
        "filter": name if name == "bilinear" else "bicubic",
    }
    settings |= {"range": [0, 1], "mean": given["mean"], "std": given["std"]}
    if mode == "squash" and share == 1:
        return settings | {"resize": "stretch"}, unsupported
    return settings | {"resize": "crop", "crop_fraction": min(1, share)}, unsupported


def sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)


def _scaling(processor: Json, unsupported: dict[str, str | None]) -> Json:
    rescales = processor.get("do_rescale", True)
    scale = processor.get("rescale_factor", 1 / 255) if rescales else 1
    low = -1 if rescales and processor.get("rescale_offset") else 0
    settings: Json = {"range": [low, round(low + 255 * scale, 6)]}
    normalises, divides_again = processor.get("do_normalize", True), processor.get("include_top")
    if (normalises or divides_again) and not processor.keys() >= {"image_mean", "image_std"}:
        unsupported["do_normalize without image_mean and image_std"] = "mean"
    elif normalises or divides_again:
        power = bool(normalises) + bool(divides_again)
        settings["mean"] = _as_list(processor["image_mean"]) if normalises else [0]
        settings["std"] = [round(it**power, 8) for it in _as_list(processor["image_std"])]
    if processor.get("do_flip_channel_order"):
        # It flips last, and the spec's order is the model's.
        settings |= {key: settings[key][::-1] for key in ("mean", "std") if key in settings}
        settings["color"] = "bgr"
    return settings


def _as_list(value: Any) -> list[float]:
    return [value] if isinstance(value, int | float) else list(value)


def _geometry(processor: Json, kind: str, unsupported: dict[str, str | None]) -> Json:
    crop_size = processor.get("do_center_crop", True) and processor.get("crop_size")
    if "size" not in processor or not processor.get("do_resize", True):
        if crop_size:
            unsupported["a crop without a resize"] = "resize"
        size = crop_size or processor.get("size")
        return {"size": sides(size)} if size else {}
    size, share = processor["size"], processor.get("crop_pct")
    resized, is_dict = sides(size), isinstance(size, dict)
    if is_dict and size.get("longest_edge"):
        unsupported["longest_edge"] = "resize"
    if crop_size:
        if kind == "levit" and not (is_dict and "height" in size):
            share = 0.875  # It enlarges the short side by 256 / 224.
        fraction = sides(crop_size)[0] / resized[0] * (share or 1)
        if fraction > 1:
            unsupported["a crop_size that is larger than size"] = "resize"
        return {"size": sides(crop_size), "resize": "crop", "crop_fraction": min(1, fraction)}
    if share and resized[0] < 384:  # From there on, ConvNeXt's stretches.
        return {"size": resized, "resize": "crop", "crop_fraction": share}
    if not share and is_dict and size.get("shortest_edge"):
        unsupported["shortest_edge without a crop"] = "resize"
        return {"size": resized, "resize": "crop"}
    return {"size": resized, "resize": "stretch"}
