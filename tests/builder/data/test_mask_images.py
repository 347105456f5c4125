"""Mask images, in the layouts and encodings in which people keep them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.true_masks import true_classes
from edgefleet_builder.data.truths import read_truths
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import InputError
from tests.builder.segmenters import LABELS, save_scenes, scene

VOC = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)
OWN = np.array([(9, 9, 9), (250, 20, 30), (1, 2, 200)], np.uint8)
TRUE = scene(0)[1]


def read(folder, written=".", role="evaluation", offset=0):
    data = Data(**{role: written}, label_offset=offset)
    spec = Spec(name="a", version="1", source="", task="segmentation", labels="a", data=data)
    return read_dataset(spec, folder, role, folder, masks=True), spec


def first_truth(folder, written=".", labels=LABELS, offset=0):
    data, spec = read(folder, written, offset=offset)
    truths = read_truths(replace(data, used_shape="mask"), spec, labels, len(labels))
    runs = true_classes(truths, 0, TRUE.shape)
    return np.repeat(runs.classes, np.diff(runs.starts)).reshape(TRUE.shape, order="F")


def with_palette(classes, palette=VOC):
    image = Image.fromarray(classes)
    image.putpalette(palette.tobytes())
    return image


def coloured(table):
    return lambda classes: Image.fromarray(np.asarray(table, np.uint8)[classes])


@pytest.mark.parametrize(
    "paint",
    [
        Image.fromarray,
        with_palette,
        coloured(VOC),
        lambda it: Image.fromarray(it).convert("RGB"),
        lambda it: Image.fromarray(it.astype(np.uint16)),
        lambda it: Image.fromarray(it.repeat(2, 0).repeat(2, 1)),
    ],
)
def test_numbers_palettes_and_vocs_colours_are_classes(tmp_path, paint):
    save_scenes(tmp_path, range(2), paint=paint)
    assert np.array_equal(first_truth(tmp_path), TRUE)


@pytest.mark.parametrize(
    ("name", "text", "paint"),
    [
        (
            "labelmap.txt",
            "# label:color_rgb\nbackground:9,9,9::\nblue:1,2,200::\nred:250,20,30::",
            coloured(OWN),
        ),
        (
            "labelmap.txt",
            "blue:1,2,200::\nbackground:9,9,9::\nred:250,20,30::",
            lambda it: with_palette(it, OWN),
        ),
        (
            "class_dict.csv",
            "name,r,g,b\nRed,250,20,30\nBlue,1, 2, 200\nBackground,9,9,9",
            coloured(OWN),
        ),
        ("label_colors.txt", "1 2 200\tblue\n250 20 30\t\tred\n9 9 9 background", coloured(OWN)),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, blue\n2, red", coloured([0, 2, 1])),
    ],
)
def test_a_legend_names_them_in_any_order(tmp_path, name, text, paint):
    save_scenes(tmp_path, range(2), paint=paint)
    (tmp_path / name).write_text(text)
    assert np.array_equal(first_truth(tmp_path), TRUE)


@pytest.mark.parametrize("table", [[0, 1, 255], [*VOC[:2], (224, 224, 192)]])
def test_255_and_vocs_border_do_not_count(tmp_path, table):
    save_scenes(tmp_path, range(2), paint=coloured(table))
    assert np.array_equal(first_truth(tmp_path), np.array([0, 1, -1])[TRUE])


def test_an_offset_leaves_out_zero_as_ade20k_needs(tmp_path):
    save_scenes(tmp_path, range(2))
    assert np.array_equal(first_truth(tmp_path, labels=LABELS[1:], offset=-1), TRUE.astype(int) - 1)


@pytest.mark.parametrize("form", ["grey", "bits", "colour", "blurred", "jpeg"])
def test_black_and_white_is_two_classes(tmp_path, form):
    def paint(classes):
        grey = coloured([0, 255, 0])(classes)
        return {
            "bits": grey.convert("1"),
            "colour": coloured([(0, 0, 0), (255, 0, 0), (0, 0, 0)])(classes),
            "blurred": grey.filter(ImageFilter.GaussianBlur(0.6)),
        }.get(form, grey)

    save_scenes(tmp_path, range(2), paint=paint)
    for file in (tmp_path / "masks").iterdir() if form == "jpeg" else ():
        if file.suffix == ".png":
            Image.open(file).convert("RGB").save(file.with_suffix(".jpg"))
            file.unlink()
    assert (first_truth(tmp_path, labels=LABELS[:2]) == (TRUE == 1)).mean() > 0.998


@pytest.mark.parametrize(
    ("picture", "mask", "written"),
    [
        ("images/{}/0.png", "annotations/{}/0.png", "."),
        ("images/{}/0.png", "masks/{}/0.png", "images/val"),
        ("images/{}/0.png", "masks/{}/0.png", "data.yaml"),
        ("{}/img/0.png", "{}/labels/0_L.png", "."),
        ("img_dir/{}/0.png", "ann_dir/{}/0.png", "."),
        ("{}/0.png", "{}/0_mask.png", "."),
        ("{}/0.png", "{}annot/0.png", "val"),
        ("{}_images/0.png", "{}_masks/0.png", "."),
        ("leftImg8bit/{}/ulm/0_leftImg8bit.png", "gtFine/{}/ulm/0_gtFine_labelTrainIds.png", "."),
        ("a/{}/0.png", "b/{}/x.png", "val.csv"),
    ],
)
def test_each_picture_gets_the_mask_of_its_own_split(tmp_path, picture, mask, written):
    for index, split in enumerate(("val", "train")):
        for name, pixels in zip((picture, mask), scene(index), strict=True):
            (file := tmp_path / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    if "gtFine" in mask:
        for other in ("color", "instanceIds", "labelIds"):
            Image.new("L", (64, 48)).save(tmp_path / f"gtFine/val/ulm/0_gtFine_{other}.png")
    texts = {
        "data.yaml": "train: images/train\nval: images/val",
        "val.csv": "image,mask\na/val/0.png,b/val/x.png",
    }
    if written in texts:
        (tmp_path / written).write_text(texts[written])
    assert np.array_equal(first_truth(tmp_path, written), TRUE)
    if written in (".", "data.yaml"):
        (sample,) = read(tmp_path, written, "calibration")[0].samples
        assert Path(sample.name) == tmp_path / picture.format("train")


def test_voc_is_read_by_its_list_for_segmentation(tmp_path):
    save_scenes(
        tmp_path, range(3), images="JPEGImages", masks="SegmentationClass", paint=with_palette
    )
    save_scenes(tmp_path, range(4), images="JPEGImages", masks="SegmentationObject")
    assert len(read(tmp_path)[0].samples) == 3
    (sets := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (sets / "val.txt").write_text("0\n2\n")
    (sets / "train.txt").write_text("1\n")
    for written in (".", "ImageSets/Segmentation/val.txt"):
        assert [Path(it.name).stem for it in read(tmp_path, written)[0].samples] == ["0", "2"]
    assert np.array_equal(first_truth(tmp_path), TRUE)


def test_cityscapes_ids_and_ultralytics_mapping_become_classes(tmp_path):
    save_scenes(tmp_path, [0], masks="gtFine", paint=coloured([4, 26, 7]))
    (tmp_path / "data.yaml").write_text(
        "val: images\nlabel_mapping: {4: ignore_label, 26: 0, 7: 1}"
    )
    wanted = np.array([-1, 0, 1])[TRUE]
    assert np.array_equal(first_truth(tmp_path, "data.yaml", ["car", "road"]), wanted)
    (tmp_path / "gtFine/0.png").rename(tmp_path / "gtFine/0_gtFine_labelIds.png")
    assert np.array_equal(first_truth(tmp_path, ".", ["car", "road"]), wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.unlink(), r"1 of the 2 pictures .* have no mask"),
        (lambda it: it.write_bytes(it.read_bytes()[:70]), r"Cannot read the mask .*0\.png"),
        (lambda it: Image.fromarray(TRUE.T).save(it), "48x64, and its picture is 64x48"),
        (lambda it: coloured(OWN)(TRUE).save(it), r"colour 1,2,200, which has no name.*labelmap"),
        (lambda it: Image.fromarray(scene(0)[0]).save(it), "blurred or compressed"),
        (lambda it: coloured([0, 1, 7])(TRUE).save(it), "uses the class 7"),
    ],
)
def test_a_mask_that_cannot_be_right_is_named(tmp_path, change, message):
    save_scenes(tmp_path, range(2))
    change(tmp_path / "masks/0.png")
    with pytest.raises(InputError, match=message):
        first_truth(tmp_path)


@pytest.mark.parametrize("paint", [(0, 0, 0), (255, 255, 255), (0,), (255,)])
def test_a_mask_may_be_only_its_transparency(tmp_path, paint):
    save_scenes(tmp_path, range(2), paint=coloured([(*paint, 0), (*paint, 255), (*paint, 255)]))
    assert np.array_equal(first_truth(tmp_path, labels=LABELS[:2]), TRUE > 0)


def test_masks_with_other_names_are_matched_or_refused_and_never_passed_over(tmp_path):
    save_scenes(tmp_path, range(2))
    for folder, start in (("images", "image_"), ("masks", "mask_")):
        for file in list((tmp_path / folder).iterdir()):
            file.rename(file.with_name(start + file.name))
    assert np.array_equal(first_truth(tmp_path), TRUE)
    for file in list((tmp_path / "masks").iterdir()):
        file.rename(file.with_stem(f"{file.stem}_final"))
    with pytest.raises(InputError, match=r"mask_0_final\.png seems to be a mask"):
        read(tmp_path)
    assert not read(tmp_path, role="calibration")[0].labelled
