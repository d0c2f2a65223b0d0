#!/usr/bin/env python3
"""Start or stop a Ray cluster that only this machine can reach."""

import argparse
from pathlib import Path

from ocl_ops.demo import run_script
from ocl_ops.engine import laptop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("--port", type=int, default=6379)
    parser.add_argument("--dashboard-port", type=int, default=8265)
    args = parser.parse_args()
    if args.action == "start":
        checkout = Path(__file__).resolve().parents[1]
        laptop.start(checkout, port=args.port, dashboard_port=args.dashboard_port)
    else:
        laptop.stop()


if __name__ == "__main__":
    run_script(main)
