"""One module for each of `ocl-ops`' commands, with a `run(args)`."""
