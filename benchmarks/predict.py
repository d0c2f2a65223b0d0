"""`predict` beside a one-by-one loop and plain Ray Data. See docs/performance.md."""

import argparse
import shutil
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import networks
import numpy as np
import ray.data
import torch
from PIL import Image
from torch import nn

import ocl_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ODD_SIZES = [
    (100, 100),
    (101, 333),
    (101, 333),
    (255, 317),
    (2047, 129),
    (1025, 1531),
    (2999, 3001),
]


def resnet_features():
    return nn.Sequential(networks.resnet_trunk(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


# Name -> the factory, and how many images to run on a CPU and on a GPU.
MODELS = {
    "small CNN": (networks.small_classifier, {"cpu": 3000, "cuda": 20000}),
    "ResNet-18": (resnet_features, {"cpu": 160, "cuda": 5000}),
}


class Stamped(nn.Module):
    """Adds the time to each result, so that a rate can leave out starting Ray and the actors."""

    def __init__(self, factory):
        super().__init__()
        self.model = factory()

    def forward(self, images):
        values = self.model(images).double()
        return torch.cat([values, values.new_full((len(values), 1), time.time())], dim=1)


def loaded(factory):
    from torch.backends import cudnn  # As a global, it would be pickled, which fails.

    cudnn.allow_tf32 = False  # As in `predict`, so that results can be compared.
    return factory().to(DEVICE).eval()


def alone(model, pixels):
    with torch.inference_mode():
        image = torch.tensor(pixels).to(DEVICE).permute(2, 0, 1)[None].contiguous() / 255
        return model(image)[0].cpu().numpy()


def loop(factory, folder):
    model = loaded(factory)
    paths = (folder / "images").iterdir()
    return {path.stem: alone(model, np.asarray(Image.open(path).convert("RGB"))) for path in paths}


class PlainActor:
    """Ray Data gives images of mixed sizes as a ragged column, so they run one by one."""

    def __init__(self, factory):
        self.model = loaded(factory)

    def __call__(self, batch):
        values = [alone(self.model, pixels) for pixels in batch["image"]]
        return {"path": batch["path"], "value": np.stack(values)}


def plain_ray(factory, folder):
    # Actors that held the CPUs would starve the reading tasks.
    actors = int(ray.cluster_resources()["GPU" if DEVICE == "cuda" else "CPU"])
    ds = ray.data.read_images(str(folder / "images"), mode="RGB", include_paths=True).map_batches(
        PlainActor,
        fn_constructor_args=[factory],
        batch_size=32,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=0,
        num_gpus=int(DEVICE == "cuda"),
    )
    return {Path(row["path"]).stem: row["value"] for row in ds.iter_rows()}


def predicted(source, factory, **options):
    rows = ocl_ops.samples(ocl_ops.predict(source, factory, **options))
    return {row["__key__"]: row["prediction"] for row in rows}


CONTENDERS = {
    "one-by-one loop": loop,
    "plain Ray Data": plain_ray,
    "predict, from files": lambda factory, folder: predicted(
        ocl_ops.read_images(folder / "images"), factory, output="value"
    ),
    "predict, from a store": lambda factory, folder: predicted(
        folder / "store", factory, output="value"
    ),
}


def race(name, photos, count, folder):
    (folder / "images").mkdir(parents=True)
    for index, path in enumerate(islice(cycle(photos), count)):
        shutil.copy(path, folder / "images" / f"{index:06}.jpg")
    ocl_ops.write(ocl_ops.read_images(folder / "images"), folder / "store")

    print(f"\n{name} on {DEVICE}, {count} images\n")
    print("| | images/s once started | in all, s |\n|---|---|---|")
    rates, expected = {}, None
    for contender, run in CONTENDERS.items():
        started = time.perf_counter()
        results = run(partial(Stamped, MODELS[name][0]), folder)
        seconds = time.perf_counter() - started
        values = np.stack([results[f"{index:06}"] for index in range(count)])
        expected = values if expected is None else expected
        np.testing.assert_allclose(values[:, :-1], expected[:, :-1], rtol=0, atol=1e-4)
        warm = np.sort(values[:, -1])[count // 10 :]
        rates[contender] = np.count_nonzero(warm > warm[0]) / (warm[-1] - warm[0])
        print(f"| {contender} | {rates[contender]:.1f} | {seconds:.1f} |", flush=True)
    return rates


def speed(photos, scale, scratch):
    lines = ["\n| | ratio | target | |\n|---|---|---|---|"]
    for name, (_, counts) in MODELS.items():
        rates = race(name, photos, round(counts[DEVICE] * scale), scratch / name)
        peers, ours = list(rates)[:2], list(rates)[2:]
        for own in ours:
            for peer in peers:
                target = 3 if (DEVICE, name, peer) == ("cuda", "small CNN", peers[0]) else 1
                ratio = rates[own] / rates[peer]
                verdict = "met" if ratio >= target else "MISSED"
                lines.append(f"| {name}: {own} / {peer} | {ratio:.2f} | ≥ {target} | {verdict} |")
    print("\n".join(lines))


def equality(photos, scratch):
    images = {}
    for index, (path, size) in enumerate(zip(photos, ODD_SIZES, strict=False)):
        picture = Image.open(path).convert("RGB").resize(size[::-1])
        picture.save(scratch / f"{index}.png", compress_level=1)
        images[str(index)] = np.asarray(picture)
    ds = ocl_ops.read_images(scratch)
    print("| model | run | largest output | largest error | target | |\n|---|---|---|---|---|---|")
    trunk = partial(networks.resnet_trunk, pretrained=True)
    for name, factory, tile in (("U-Net", networks.UNet, 512), ("ResNet-18 trunk", trunk, 1536)):
        model = loaded(factory)
        expected = {key: alone(model, pixels) for key, pixels in images.items()}
        largest = max(np.abs(each).max() for each in expected.values())
        for way, options in (("grouped", {}), (f"tile={tile}", {"tile": tile})):
            results = predicted(ds, factory, output="dense", **options)
            assert all(results[key].shape == each.shape for key, each in expected.items())
            error = max(np.abs(results[key] - each).max() for key, each in expected.items())
            verdict = "met" if error <= 1e-4 else "MISSED"
            print(
                f"| {name} | {way} | {largest:.1f} | {error:.1e} | ≤ 1e-4 | {verdict} |", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with real VOC images in or below it")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of images")
    parser.add_argument(
        "--equality", action="store_true", help="compare results on sizes from 100 to 3000 instead"
    )
    args = parser.parse_args()
    if not (photos := sorted(args.source.rglob("*.jpg"))):
        parser.error(f"{args.source} holds no .jpg files")
    ray.cloudpickle.register_pickle_by_value(networks)
    ray.data.DataContext.get_current().enable_progress_bars = False
    with tempfile.TemporaryDirectory() as scratch:
        if args.equality:
            equality(photos, Path(scratch))
        else:
            speed(photos, args.scale, Path(scratch))


if __name__ == "__main__":
    main()
