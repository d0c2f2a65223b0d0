"""A store: Parquet files, and a manifest that is written last."""
