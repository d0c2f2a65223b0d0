"""`python -m ocl_ops` is the `ocl-ops` command."""

from ocl_ops.cli.main import main

main()
