"""A wheel of the very code that is running. It needs no source tree and no build tools."""

import base64
import hashlib
import io
import re
import zipfile
from collections.abc import Iterator
from configparser import ConfigParser
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import Distribution, PackageNotFoundError, distribution, version
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_EXTRAS = ("tpu", "gcs", "s3", "tensorboard", "wandb", "eval")


@dataclass(frozen=True)
class Wheel:
    name: str
    content: bytes
    pins: list[str]
    """The dependencies at the versions installed here, except torch, which torch-xla decides."""
    extras: tuple[str, ...] = _EXTRAS

    @property
    def id(self) -> str:
        return hashlib.sha256(self.content + " ".join(self.pins).encode()).hexdigest()[:16]


def build_wheel() -> Wheel:
    installed = distribution("trainer-toolkit")
    stem, requirements = f"trainer_toolkit-{installed.version}", _requirements(installed)
    files = {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in _files_in(_PACKAGE)}
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in _metadata(installed, requirements).items()}
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*(_record_line(*file) for file in files.items()), f"{record},,\n"]).encode()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # It has no date, so the same code gives the same bytes.
    return Wheel(f"{stem}-py3-none-any.whl", content.getvalue(), list(_pins(requirements)))


def _files_in(folder: Path) -> Iterator[Path]:
    """In a checkout the bundled folders are links, which `rglob` would not follow."""
    for path in sorted(folder.iterdir()):
        if path.name != "__pycache__" and not path.name.startswith("."):
            yield from _files_in(path) if path.is_dir() else [path]


def _requirements(installed: Distribution) -> list[str]:
    """An editable install keeps the list of the day it was made, so a checkout's own goes first."""
    setup = ConfigParser(interpolation=None)
    setup.read(_PACKAGE.parent / "setup.cfg")
    if setup.get("metadata", "name", fallback=None) != "trainer-toolkit":
        return installed.requires or []
    lines = setup["options"]["install_requires"].strip().splitlines()
    for extra, needs in setup["options.extras_require"].items():
        lines += [f'{line}; extra == "{extra}"' for line in needs.strip().splitlines()]
    return lines


def _pins(requirements: list[str]) -> Iterator[str]:
    for line in requirements:
        if ";" not in line and (name := re.split(r"[^\w.-]", line)[0]) != "torch":
            with suppress(PackageNotFoundError):
                yield f"{name}=={version(name).partition('+')[0]}"


def _metadata(installed: Distribution, requirements: list[str]) -> dict[str, str]:
    extras = dict.fromkeys(re.findall(r"extra == .([\w-]+)", " ".join(requirements)))
    lines = ["Metadata-Version: 2.1", "Name: trainer-toolkit", f"Version: {installed.version}"]
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    return {
        "METADATA": "\n".join([*lines, ""]),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: toolkit\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }


def _record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f'"{name}",sha256={digest},{len(data)}\n'
