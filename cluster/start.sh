#!/usr/bin/env bash
# Starts the laptop cluster in the checkout's own environment, setting that up if need be.
set -euo pipefail
cd "$(dirname "$0")/.."
make --silent .venv/.installed
exec .venv/bin/python cluster/laptop.py start "$@"
