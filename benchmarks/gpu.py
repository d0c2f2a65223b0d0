"""On a GPU: a Stream beside a tuned pinned-memory DataLoader, each ending in the same device batch.

`--prepare` writes the store and needs Ray; the timing does not. `--device cpu` tries the script.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import peers
import torch
from streams import CORES, make_loader, prepare
from workloads import WORKLOADS, copy_voc


def pinned_batches(loader, device):
    """uint8 crosses the bus, and is normalised on the device."""
    gain, bias = peers.GAIN.to(device), peers.BIAS.to(device)
    for large, small in loader:
        keys = {"__key__": small.pop("__key__")}
        tensors = large | {name: torch.from_numpy(value) for name, value in small.items()}
        batch = {name: value.to(device, non_blocking=True) for name, value in tensors.items()}
        image, sizes = (
            torch.addcmul(bias, batch["image"], gain),
            batch["image_size"][:, :, None, None, None],
        )
        rows, columns = (torch.arange(length, device=device) for length in image.shape[2:])
        yield (
            batch
            | keys
            | {"image": image * ((rows[:, None] < sizes[:, 0]) & (columns < sizes[:, 1]))}
        )


def rate(epoch, device):
    started = time.perf_counter()
    images = sum(len(batch["image"]) for batch in epoch())
    if device != "cpu":
        torch.cuda.synchronize()
    return images / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the copies and the store are kept")
    parser.add_argument(
        "--prepare", type=Path, metavar="VOC", help="fill the folder from this first"
    )
    parser.add_argument("--samples", type=int, default=8160)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    if args.prepare:
        copy_voc(args.prepare, args.folder / "source", args.samples, only_masked=True)
        prepare([args.folder])

    print("| workload | loader | images/s | ratio | ≥ 3 |\n|---|---|---|---|---|")
    for workload in ("224", "native"):
        side, longest, batch_size = WORKLOADS[workload]
        dataset = peers.VocHandTuned(args.folder / "source", side, longest, 0.5)
        loader = peers.Loader(dataset, batch_size, CORES).data_loader(
            pin_memory=args.device != "cpu"
        )
        epochs = {"DataLoader": partial(pinned_batches, loader, args.device)}
        for place in ("threads", "device"):
            stream = make_loader(
                "ocl-ops", workload, args.folder, 0, device=args.device, decode_on=place
            )
            epochs[f"Stream, decoding on {place}"] = stream.__iter__
        rounds = [[rate(epoch, args.device) for epoch in epochs.values()] for _ in range(4)]
        rates = list(map(statistics.median, zip(*rounds[1:], strict=True)))
        for name, own in zip(epochs, rates, strict=True):
            verdict = "" if name == "DataLoader" else "met" if own >= 3 * rates[0] else "MISSED"
            print(f"| {workload} | {name} | {own:.0f} | {own / rates[0]:.2f} | {verdict} |")


if __name__ == "__main__":
    main()
