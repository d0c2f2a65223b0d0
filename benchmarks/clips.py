"""Random windows of real videos: a Stream beside a DataLoader that reads the same files."""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np
import ray
import torch
from torch.nn.functional import interpolate

import ocl_ops
from ocl_ops import augment

FRAMES, SIZE, BATCH = 8, (128, 224), 4


class Windows(torch.utils.data.Dataset):
    """OpenCV for frames. PyAV for files, from the key frame before the window."""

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
    for _ in loader:
        pass
    return count / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path, help="video files, or folders of frames")
    parser.add_argument("--copies", type=int, default=48)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    steps = [augment.RandomClip(FRAMES), augment.Resize(SIZE)]
    print("| video | Stream, clips/s | DataLoader | ratio | ≥ 1 |\n|---|---|---|---|---|")
    for video in args.videos:
        with tempfile.TemporaryDirectory() as scratch:
            (source := Path(scratch, "source")).mkdir()
            copy = shutil.copytree if video.is_dir() else shutil.copy
            paths = [Path(copy(video, source / f"{n}{video.suffix}")) for n in range(args.copies)]
            store = ocl_ops.write(ocl_ops.read_videos(source), Path(scratch, "store"))
            ray.shutdown()
            stream = ocl_ops.Stream(store, batch_size=BATCH, augment=steps)
            batch = next(iter(stream))
            theirs = Windows(paths, int(batch["frame_index"][0, 0]))[0]
            assert (batch["image"][0].float() - theirs).abs().mean() < 1.5
            loader = torch.utils.data.DataLoader(
                Windows(paths),
                BATCH,
                True,
                num_workers=torch.get_num_threads(),
                persistent_workers=True,
            )
            rounds = [[rate(each, args.copies) for each in (stream, loader)] for _ in range(4)]
        ours, peer = map(statistics.median, zip(*rounds[1:], strict=True))
        verdict = "met" if ours >= peer else "MISSED"
        print(f"| {video.name} | {ours:.0f} | {peer:.0f} | {ours / peer:.2f} | {verdict} |")


if __name__ == "__main__":
    main()
