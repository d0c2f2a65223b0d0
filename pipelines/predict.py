#!/usr/bin/env python3
"""Images -> a model on Ray's actors -> a store of predictions, COCO results or PNG masks."""

from typing import Any

import ocl_ops
from ocl_ops import augment, demo


def main() -> None:
    parser = demo.pipeline_parser(__doc__, "a folder of images")
    parser.set_defaults(batch_size=256)
    add = parser.add_argument
    add("--model", help="module:function, file.py:function or an exported program's file")
    add(
        "--output",
        choices=("dense", "features", "label_map", "value", "detections"),
        help="default: dense, or label_map with --masks",
    )
    add("--tile", type=int, help="run larger images as tiles of this many pixels a side")
    add("--halo", type=int, help="how far the model sees, in pixels; default: measured")
    add("--stride", type=int, help="the model's stride, in pixels; default: measured")
    add("--blend", action="store_true", help="accept approximate tiles")
    add("--overlap", type=float, help="for detections, the share that tiles overlap; default: 0.2")
    add("--whole-image", action="store_true", help="also detect on the whole image, shrunk")
    add("--pad-to-multiple", type=int, help="pad inputs to a multiple, and crop outputs back")
    add("--stretch", action="store_true", help="stretch a strided map over the input")
    add("--activation", choices=("softmax", "sigmoid"), help="of a DETR that has no config")
    add("--padding", action="store_true", help="pad batches, and pass the model a pixel mask")
    add("--resize", type=int, help="the short side to give the model")
    add("--max-size", type=int, help="the most that the long side may be")
    add("--imagenet", action="store_true", help="normalise by ImageNet's mean and std")
    add("--threshold", type=float, help="the least score of a detection, or of a one-class mask")
    add("--max-pixels", type=int, help="the most pixels in a batch")
    add("--keep-images", action="store_true", help="store the images too, for `ocl-ops preview`")
    add("--coco", help="a COCO results file to write")
    add("--masks", help="a folder to write PNG masks to")
    args = parser.parse_args()
    job = demo.Job(__file__, args)
    if args.masks and args.source:
        masks, photos = ocl_ops.Folder.at(args.masks), ocl_ops.Folder.at(args.source, reading=True)
        if f"{masks}/".startswith(f"{photos}/"):
            parser.error(f"--masks lies among the images in {photos}; choose a folder outside it")
    maps = "label_map" if args.masks or args.model is None else "dense"
    output: Any = args.output or ("detections" if args.coco else maps)
    if args.coco and output != "detections":
        parser.error(f"--coco needs --output detections, not {output}")
    if args.masks and output not in ("label_map", "detections"):
        parser.error(f"--masks needs --output label_map or detections, not {output}")
    if args.masks:
        demo.masks_folder(args.masks, overwrite=args.overwrite)
    if args.model is None:
        print("No --model was given, so this run uses an EXAMPLE model, which marks edges.")
    resized = args.resize is not None or args.max_size is not None

    with job.source(lambda folder: demo.generate_images(folder) / "images") as source:
        ds = ocl_ops.predict(
            ocl_ops.read_images(source, labels=None),
            args.model or demo.edge_finder,
            output=output,
            tile=args.tile,
            halo=args.halo,
            stride=args.stride,
            blend=args.blend,
            overlap=args.overlap,
            whole_image=args.whole_image,
            pad_to_multiple=args.pad_to_multiple,
            stretch=args.stretch,
            activation=args.activation,
            padding=args.padding,
            augment=augment.Resize(args.resize, max_size=args.max_size) if resized else None,
            normalize=ocl_ops.IMAGENET if args.imagenet else None,
            batch_size=args.batch_size,
            max_pixels=args.max_pixels,
            threshold=args.threshold,
            keep=["image"] if args.keep_images or args.source is None else [],
        )
        store = ocl_ops.write(ds, job.out, **job.write_options)

    print(f"Stored {output} predictions for {len(store):,} images in {store.path}.")
    if args.coco:
        print(f"Wrote {ocl_ops.export_coco(store, args.coco):,} detections to {args.coco}.")
    if args.masks:
        count = ocl_ops.export_masks(store, args.masks, overwrite=args.overwrite)
        print(f"Wrote {count:,} masks to {args.masks}.")


if __name__ == "__main__":
    demo.run_script(main)
