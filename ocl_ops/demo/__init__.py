"""Generated datasets and downloads, for trying the pipelines and for tests."""
