#!/usr/bin/env bash
# Stops the cluster that start.sh began, and no other Ray process.
set -euo pipefail
cd "$(dirname "$0")/.."
exec .venv/bin/python cluster/laptop.py stop
