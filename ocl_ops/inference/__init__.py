"""Running a model over a Dataset, with results that batching does not change."""
