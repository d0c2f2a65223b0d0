"""A store: Parquet or Arrow files, and a manifest that is written last."""
