"""An environment with the oldest minor release of each dependency that pyproject.toml allows.

It is built once, in .venv-oldest/ or $OCL_OPS_OLDEST, and holds none of the optional packages.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def floors():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    pins = []
    for requirement in project["dependencies"]:
        name, floor = re.match(r"(.+)>=([\d.]+)", requirement).groups()
        pins.append(f"{name}~={'.'.join([*floor.split('.'), '0', '0'][:3])}")
    return pins


def oldest_python():
    folder = Path(os.environ.get("OCL_OPS_OLDEST", CHECKOUT / ".venv-oldest"))
    python, installed = folder / "bin" / "python", folder / "floors.txt"
    if not installed.exists() or installed.read_text().split() != floors():
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "--quiet", *floors()], check=True)
        installed.write_text("\n".join(floors()))
    return python


if __name__ == "__main__":
    print(oldest_python())
