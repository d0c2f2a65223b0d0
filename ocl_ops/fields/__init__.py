"""What a sample is: kinds, encoded images, run-length masks, and their Arrow columns."""
