"""Chooses the torch that `make` installs: the one already there, else the build that suits this machine."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

TESTED = "torch==2.13.0"
OLDEST = (2, 9)


def has_usable_torch() -> bool:
    try:
        release = metadata.version("torch").split(".")[:2]
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, release)) >= OLDEST


def has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def pip_installs(*arguments: str, quietly: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.run(command, capture_output=quietly).returncode == 0


def install() -> bool:
    if has_usable_torch():
        return True
    # On Linux the default build brings several GB of CUDA libraries. A cluster's login node has no GPU
    # and still needs them, which is what CUDA=1 is for.
    if sys.platform == "linux" and not has_gpu() and os.environ.get("CUDA") != "1":
        if pip_installs(f"{TESTED}+cpu", quietly=True):
            print("No GPU was found, so torch is the CPU build. For CUDA: rm -r .venv && make install CUDA=1")
            return True
        print("pip's indexes have no CPU-only torch, so this installs the default build, which runs on a CPU too.")
    return pip_installs(TESTED)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything has checked it)
        sys.exit("The toolkit needs Python 3.11 or newer. Name one with: make PYTHON=python3.11")
    if sys.argv[1] == "venv-options":
        print("--system-site-packages" if has_usable_torch() else "")
    else:
        sys.exit(0 if install() else 1)
