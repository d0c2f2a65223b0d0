"""The `features.json` of TensorFlow Datasets, in its present form and its two earlier ones."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ocl_ops.codecs.png import is_deep_png
from ocl_ops.errors import SourceError
from ocl_ops.fields.boxes import Boxes
from ocl_ops.fields.kinds import CANONICAL, DETACHED, NAMED, Kind
from ocl_ops.io.folder import Folder
from ocl_ops.sources.boxes import box_kind
from ocl_ops.sources.containers.guessing import LABELS, MEASURES
from ocl_ops.sources.text import read_lines, read_text
from ocl_ops.sources.tfrecord.example import Example
from ocl_ops.sources.tfrecord.features import BYTES, ENCODED, TEXT, Feature

FEATURES_FILE = "features.json"

_OBJECT_FIELDS = {"label": "category", "is_crowd": "crowd", "is_difficult": "difficult"}


def read_features(folder: Folder, examples: Sequence[Example]) -> list[Feature]:
    """Fields are named by their paths, with dots, but for the picture and its objects."""
    try:
        leaves = list(_leaves(json.loads(read_text(folder, FEATURES_FILE)), (), ()))
        features = [_feature(folder, examples, *leaf) for leaf in leaves]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SourceError(
            f"{folder / FEATURES_FILE} cannot be read ({type(error).__name__}: {error}). "
            "Restore the file that TensorFlow Datasets wrote, or pass features=."
        ) from None
    return _with_usual_names(features)


def _leaves(
    node: Any, path: tuple[str, ...], lengths: tuple[int, ...]
) -> Iterator[tuple[tuple[str, ...], tuple[int, ...], str, Any]]:
    """Each leaf's path, the lengths of the sequences around it, its class and its settings."""
    type_ = (node.get("pythonClassName") or node["type"]).rpartition(".")[2]
    content = next((value for value in node.values() if isinstance(value, dict)), {})
    content = json.loads(content["json"]) if "jsonFeature" in node else content
    if "featuresDict" in node or type_ == "FeaturesDict":
        wrapped = "featuresDict" in node or "proto_cls" in node
        for name, child in sorted((content["features"] if wrapped else content).items()):
            yield from _leaves(child, (*path, name), lengths)
    elif "feature" in content and type_ == "Optional":
        yield from _leaves(content["feature"], path, lengths)
    elif "feature" in content:
        yield from _leaves(content["feature"], path, (*lengths, int(content.get("length") or -1)))
    elif "languages" in content:
        varying = content.get("variableLanguagesPerExample") or "Variable" in type_
        for name in ("language", "translation") if varying else content["languages"]:
            yield (*path, name), (*lengths, *[-1] * bool(varying)), "Text", {}
    else:
        yield path, lengths, type_, content


def _feature(
    folder: Folder,
    examples: Sequence[Example],
    path: tuple[str, ...],
    lengths: tuple[int, ...],
    type_: str,
    content: Any,
) -> Feature:
    source, name = "/".join(path), ".".join(path).replace("/", ".")
    given = content.get("shape") or ()
    dimensions = given.get("dimensions", ()) if isinstance(given, dict) else given
    shape = tuple(-1 if n is None else int(n) for n in dimensions)
    if type_ == "Video":
        lengths, shape = (*lengths, shape[0]), shape[1:]
    ragged = max(len(lengths) - 1, 0)
    source += "/ragged_flat_values" * bool(ragged)
    dtype = content.get("dtype", "")
    # The number of frames or rows is what the record holds.
    feature = Feature(source, name, dtype, (-1,) * bool(lengths), ragged=ragged)
    feature = replace(feature, optional=bool(content.get("optional")))

    if type_ in ("Image", "LabeledImage", "Video"):
        files = (file for each in examples for file in list(each.get(source, []))[:1])
        deep = dtype not in ("", "uint8") or any(map(is_deep_png, files))
        ids = type_ == "LabeledImage" or (LABELS.search(name) and not MEASURES.search(name))
        if not ids or dtype == "float32":
            role = "dense" if deep or MEASURES.search(name) else "image"
        elif shape[-1:] != (1,):
            role = "dense"
        else:  # A sequence of objects has a plane for each; one of frames has a map for each.
            role = "masks" if lengths and "mask" in name and len(path) > 1 else "label_map"
        packing = "float32" if dtype == "float32" else ""
        return replace(feature, dtype=ENCODED, kind=NAMED[role], packing=packing)
    if type_ == "ClassLabel":
        file = "-".join(part.replace("/", ".") for part in path) + ".labels.txt"
        names = read_lines(folder, file) if folder.is_file(file) else []
        return replace(
            feature, dtype="int64", kind=Kind(fill=-1, class_names=tuple(enumerate(names)))
        )
    if type_ == "BBoxFeature":  # Those of each frame of a clip cannot follow the image.
        written = content.get("bboxFormat") or content.get("bbox_format") or "REL_YXYX"
        relative, _, order = written.rpartition(".")[2].lower().rpartition("_")
        kind = DETACHED if ragged else box_kind(order + {"": "", "rel": "_unit"}[relative])
        return replace(feature, dtype="float32", shape=(-1, 4), kind=kind)
    if type_ == "Text" and content.get("use_encoder"):
        return replace(feature, dtype="int64", shape=(-1,))
    if type_ == "Text":
        return replace(feature, dtype=TEXT)
    if dtype in ("string", "str", "object", ""):
        return replace(
            feature, dtype=TEXT if dtype else BYTES, shape=(-1,) * bool(lengths or shape)
        )

    packing = "zlib" if content.get("encoding") == "zlib" else ""
    feature = replace(feature, dtype=np.dtype(dtype).name, packing=packing)
    if shape.count(-1) > 1:
        return replace(feature, source=f"{source}/value", shaped_by=f"{source}/shape")
    if lengths and -1 in shape:  # Only a fixed number of rows could tell how long each is.
        return replace(feature, shape=(lengths[-1], *shape) if lengths[-1] > 0 else (-1,))
    return replace(feature, shape=(*feature.shape, *shape))


def _with_usual_names(features: list[Feature]) -> list[Feature]:
    names: dict[str, str] = {}
    pictures = [each.name for each in features if each.kind == NAMED["image"]]
    if pictures and all(each.name != "image" for each in features):
        names["video" if "video" in pictures else pictures[0]] = "image"
    if boxes := next((each.name for each in features if isinstance(each.kind, Boxes)), None):
        group, _, _ = boxes.rpartition(".")
        for each in features:
            own = each.name.removeprefix(f"{group}.")
            if group and own != each.name and each.shape[:1] == (-1,) and not each.ragged:
                names[each.name] = f"instance_{_OBJECT_FIELDS.get(own, own)}"
        names[boxes] = "instance_bbox"
    renamed = [replace(each, name=names.get(each.name, each.name)) for each in features]
    for index, each in enumerate(renamed):
        if each.name in CANONICAL and each.kind and each.kind.class_names:
            kind = replace(CANONICAL[each.name], class_names=each.kind.class_names)
            renamed[index] = replace(each, kind=kind)
    return renamed
