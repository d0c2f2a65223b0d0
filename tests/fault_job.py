"""The drivers that tests/test_faults.py harms. Usage: fault_job.py JOB SOURCE OUT FOLDER [again]

Work is logged in FOLDER/log. If FOLDER/armed exists, one task stops partway through the job and
puts its process id in FOLDER/caught.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import ocl_ops
from ocl_ops.demo import run_script
from ocl_ops.sources import base as sources

JOB, SOURCE, OUT, FOLDER = *sys.argv[1:4], Path(sys.argv[4])
TRAP_AFTER = 70


def log(what):
    with open(FOLDER / "log", "a") as file:
        print(what, file=file)
    if (FOLDER / "armed").exists() and (FOLDER / "log").read_text().count("\n") > TRAP_AFTER:
        with suppress(FileNotFoundError):
            (FOLDER / "armed").rename(FOLDER / "sprung")
            (FOLDER / "sprung").write_text(str(os.getpid()))
            (FOLDER / "sprung").rename(FOLDER / "caught")
            time.sleep(600)


def operator(sample):
    if JOB == "crash" and sample["__key__"] == "000042":
        os._exit(1)
    log(sample["__key__"])
    return sample


def model():
    def brightest(images):
        for _ in images:
            log("image")
        return images.amax(dim=(2, 3))

    return brightest


def prepare():
    sources._FEWEST_TASK_BYTES = 1  # Several tasks, from few images.
    ocl_ops.write(
        ocl_ops.apply(ocl_ops.read_voc(SOURCE), operator), OUT, overwrite=True, resume=True
    )


def predict():
    ds = ocl_ops.predict(SOURCE, model, output="value", actors=2)
    ocl_ops.write(ds, OUT)


def stream():
    """Saves each batch's keys and sums together with the state, as a checkpoint would."""
    batches = ocl_ops.Stream(
        SOURCE, batch_size=4, operators=operator, decode_on="cluster", window_bytes=200_000
    )
    saved = json.loads(Path(OUT).read_text()) if Path(OUT).exists() else {"batches": []}
    if "state" in saved:
        batches.load_state_dict(saved["state"])
    for batch in batches:
        saved["batches"].append([batch["__key__"], batch["image"].sum().item()])
        (FOLDER / "saving").write_text(json.dumps(saved | {"state": batches.state_dict()}))
        (FOLDER / "saving").replace(OUT)


if sys.argv[5:] == ["again"]:  # By now, the killed driver's tasks have ended.
    ocl_ops.start_ray()
    (FOLDER / "armed").touch()
run_script({"predict": predict, "stream": stream}.get(JOB, prepare))
