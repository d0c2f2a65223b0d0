"""From planned views to padded tensors, on the CPU and on a device."""
