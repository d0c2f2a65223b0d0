"""From sizes to a plan of batches, and from compact samples to padded arrays."""
