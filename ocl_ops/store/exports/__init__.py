"""Write a store out again, as a dataset that other tools read."""
