"""Random windows of real videos: a Stream beside a DataLoader that reads the same files."""

import argparse
import itertools
import random
import shutil
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

import av
import cv2
import numpy as np
import ray
import torch
from streams import folder_bytes
from torch.nn.functional import interpolate

import ocl_ops
from ocl_ops import augment

FRAMES, SIZE, BATCH = 8, (128, 224), 4


class Windows(torch.utils.data.Dataset):
    """OpenCV for frames. PyAV for files, from the key frame before the window. Or a cache."""

    def __init__(self, paths, start=None):
        self.paths, self.start = paths, start

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        frames = torch.from_numpy(np.stack(list(self.frames(self.paths[index]))))
        return interpolate(frames.permute(0, 3, 1, 2), SIZE, mode="bilinear", antialias=True)

    def first(self, length):
        return random.randint(0, length - FRAMES) if self.start is None else self.start

    def frames(self, path):
        if path.suffix == ".npy":
            clip = np.load(path, mmap_mode="r")
            yield from clip[self.first(len(clip)) :][:FRAMES]
            return
        if path.is_dir():
            files = sorted(path.iterdir())
            for file in files[self.first(len(files)) :][:FRAMES]:
                yield cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)
            return
        with av.open(path) as file:
            stream, converter = file.streams.video[0], av.video.reformatter.VideoReformatter()
            stream.thread_count = 1
            wanted = round(self.first(stream.frames) / stream.average_rate / stream.time_base)
            file.seek(wanted, stream=stream)
            due = (frame for frame in file.decode(stream) if frame.pts >= wanted)
            for _, frame in zip(range(FRAMES), due, strict=False):
                yield converter.reformat(frame, format="rgb24", threads=1).to_ndarray()


def rate(loader, count):
    started = time.perf_counter()
    for epochs in itertools.count(1):
        deque(loader, maxlen=0)
        if (seconds := time.perf_counter() - started) > 1:
            return epochs * count / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path, help="video files, or folders of frames")
    parser.add_argument("--copies", type=int, default=48)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    steps = [augment.RandomClip(FRAMES), augment.Resize(SIZE)]
    print("| video | loader | clips/s | kB a frame | over the DataLoader | target |")
    print("|---|---|---|---|---|---|")
    for video in args.videos:
        with tempfile.TemporaryDirectory() as scratch:
            (source := Path(scratch, "source")).mkdir()
            copy = shutil.copytree if video.is_dir() else shutil.copy
            paths = [Path(copy(video, source / f"{n}{video.suffix}")) for n in range(args.copies)]
            # A video file keeps its packets under either codec.
            targets = {"source": 1, "fast": 3} if video.is_dir() else {"source": 1}
            folders = {f"Stream, {codec}": Path(scratch, codec + "-store") for codec in targets}
            for codec, folder in zip(targets, folders.values(), strict=True):
                ocl_ops.write(ocl_ops.read_videos(source), folder, codec=codec)
            ray.shutdown()
            loaders = [ocl_ops.Stream(f, batch_size=BATCH, augment=steps) for f in folders.values()]
            for batch in (next(iter(stream)) for stream in loaders):
                theirs = Windows(paths, int(batch["frame_index"][0, 0]))[0]
                assert (batch["image"][0].float() - theirs).abs().mean() < 1.5
            frames = np.asarray(next(ocl_ops.samples(folders["Stream, source"]))["image"])
            (cache := Path(scratch, "cache")).mkdir()
            for number in range(args.copies):
                np.save(cache / f"{number}.npy", frames)
            folders |= {"decoded cache": cache, "DataLoader": source}
            workers = {"num_workers": torch.get_num_threads(), "persistent_workers": True}
            loaders += [
                torch.utils.data.DataLoader(Windows(files), BATCH, True, **workers)
                for files in (sorted(cache.iterdir()), paths)
            ]
            rounds = [[rate(each, args.copies) for each in loaders] for _ in range(4)]
            rates = list(map(statistics.median, zip(*rounds[1:], strict=True)))
            for (name, folder), own in zip(folders.items(), rates, strict=True):
                size, ratio = folder_bytes(folder) / args.copies / len(frames), own / rates[-1]
                target = targets.get(name.removeprefix("Stream, "))
                verdict = f"≥ {target}, {'met' if ratio >= target else 'MISSED'}" if target else ""
                cells = video.name, name, f"{own:.0f}", f"{size / 1e3:.0f}", f"{ratio:.2f}", verdict
                print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
