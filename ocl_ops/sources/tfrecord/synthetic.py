"""The name under which the 0.2.0 manual imports the generator."""

from ocl_ops.demo.tfrecord import generate_tfrecords

__all__ = ["generate_tfrecords"]
