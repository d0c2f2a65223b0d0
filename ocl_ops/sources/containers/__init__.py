"""What TFRecord files and tars have in common: many samples a file, with fields of any name."""
