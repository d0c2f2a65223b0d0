"""Random patches of a huge image and its label map, beside decoding the two whole."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
import tifffile
from PIL import Image
from streams import folder_bytes

import ocl_ops
from ocl_ops import augment, sampling

PATCH, PATCHES = 512, 64


def write_scene(folder, photograph, side):
    """An RGB PNG, a JPEG and a four-band 16-bit TIFF, each with a map of 20 classes."""
    rng = np.random.default_rng(0)
    pixels = np.array(Image.open(photograph).convert("RGB").resize((side, side), Image.BICUBIC))
    noise = rng.integers(0, 8, (side, side, 1), np.uint8)
    regions = Image.fromarray(rng.integers(0, 20, (side // 40,) * 2, np.uint8))
    regions.resize((side, side), Image.NEAREST).save(folder / "map.png")
    for name in ("png", "jpg", "tif"):
        (images := folder / name / "images").mkdir(parents=True)
        (maps := folder / name / "maps").mkdir()
        (maps / "scene_mask.png").hardlink_to(folder / "map.png")
        if name == "tif":
            bands = (pixels[..., [0, 1, 2, 1]].astype(np.uint16) << 4) + noise
            tifffile.imwrite(
                images / "scene.tif",
                bands,
                photometric="minisblack",
                planarconfig="contig",
                compression="zlib",
            )
        else:
            picture = Image.fromarray(np.minimum(pixels, 247) + noise)
            picture.save(images / f"scene.{name}", quality=92, compress_level=1)
        yield folder / name


def processor_seconds(work, rounds):
    """The least of some rounds, over all threads."""
    seconds = []
    for _ in range(rounds):
        started = time.process_time()
        work()
        seconds.append(time.process_time() - started)
    return min(seconds)


def measure(folder):
    [file] = (folder / "images").iterdir()

    def decode_whole():
        image = tifffile.imread(file) if file.suffix == ".tif" else np.asarray(Image.open(file))
        return image, np.asarray(Image.open(folder / "maps/scene_mask.png"))

    store = ocl_ops.open(folder / "store")
    for stored, expected in zip(
        map(store["scene"].get, ("image", "class_map")), decode_whole(), strict=True
    ):
        assert np.abs(stored[::9].squeeze().astype(int) - expected[::9]).max() <= 4 * (
            file.suffix == ".jpg"
        )
    steps = [augment.RandomCrop(PATCH)]
    stream = ocl_ops.Stream(store, batch_size=16, sampler=sampling.Repeat(PATCHES), augment=steps)
    patch = processor_seconds(lambda: list(stream), 4) / PATCHES
    files = processor_seconds(decode_whole, 2)
    whole = processor_seconds(lambda: store["scene"], 2)
    share = min(files, whole) / patch
    print(
        f"| {file.name} | {folder_bytes(folder / 'store') / file.stat().st_size:.2f} "
        f"| {1e3 * files:.0f} | {1e3 * whole:.0f} | {1e3 * patch:.2f} "
        f"| 1/{share:.0f}, {'met' if share >= 50 else 'MISSED'} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path, help="it is enlarged, and given a sensor's noise")
    parser.add_argument("--side", type=int, default=8000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = list(write_scene(Path(scratch), args.photograph, args.side))
        for folder in folders:
            pixels = "native" if folder.name == "tif" else "rgb"
            ds = ocl_ops.read_images(folder / "images", label_maps=folder / "maps", pixels=pixels)
            ocl_ops.write(ds, folder / "store", codec="fast")
        ray.shutdown()
        print("| source | store / file | files, CPU ms | whole sample | a patch | ≤ 1/50 of both |")
        print("|---|---|---|---|---|---|")
        for folder in folders:
            measure(folder)


if __name__ == "__main__":
    main()
