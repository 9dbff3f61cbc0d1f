"""Running `gcloud compute tpus`, or printing what would be run."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from toolkit.errors import InputError, RunError

_LINES_QUOTED = 12


@dataclass(frozen=True)
class Gcloud:
    project: str | None
    zone: str | None
    """Both are known, except in a dry run, whose commands then leave them to gcloud."""
    dry_run: bool = False

    def attempt(self, *words: str, given: str = "", is_shown: bool = False) -> subprocess.CompletedProcess[str]:
        """`given` goes to standard input. With `is_shown`, standard output is the user's own."""
        place = [f"--{flag}={value}" for flag, value in (("project", self.project), ("zone", self.zone)) if value]
        command = ["gcloud", "compute", "tpus", *words, *place, "--quiet"]
        if self.dry_run:
            print(shlex.join(command))
            return subprocess.CompletedProcess(command, 0, "{}", "")
        output = None if is_shown else subprocess.PIPE
        return subprocess.run(command, input=given, stdout=output, stderr=subprocess.PIPE, text=True, errors="replace")

    def run(self, *words: str, remedy: str, is_shown: bool = False) -> None:
        if (done := self.attempt(*words, is_shown=is_shown)).returncode:
            raise _refusal(done, remedy)

    def describe(self, kind: str, name: str) -> dict[str, Any] | None:
        """None if there is no such thing."""
        done = self.attempt(kind, "describe", name, "--format=json")
        if done.returncode and "NOT_FOUND" in done.stderr:
            return None
        if done.returncode:
            raise _refusal(done, "Check the project and the zone, and that you are logged in: gcloud auth list")
        return json.loads(done.stdout)


def find_gcloud(project: str | None, zone: str | None, *, dry_run: bool) -> Gcloud:
    if dry_run:
        return Gcloud(project, zone, dry_run=True)
    if shutil.which("gcloud") is None:
        remedy = "Install the Google Cloud CLI and run `gcloud init`. --dry-run prints the commands without it."
        raise InputError("gcloud", "There is no such command here.", remedy)
    return Gcloud(project or _configured("core/project"), zone or _configured("compute/zone"))


def check_name(name: str, flag: str) -> None:
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        remedy = "Use up to 63 lower-case letters, digits and hyphens, beginning with a letter."
        raise InputError(flag, f"`{name}` cannot name a TPU.", remedy)


def quoted_end(output: str) -> str:
    return "".join(f"\n    {line}" for line in output.strip().splitlines()[-_LINES_QUOTED:])


def _configured(setting: str) -> str:
    done = subprocess.run(["gcloud", "config", "get", setting], input="", capture_output=True, text=True)
    if done.returncode:
        raise _refusal(done, "Run `gcloud init`.")
    if not done.stdout.strip():
        name = setting.partition("/")[2]
        remedy = f"Add --{name}, or run: gcloud config set {setting} {name.upper()}"
        raise InputError(f"--{name}", f"neither this flag nor gcloud's configuration names a {name}.", remedy)
    return done.stdout.strip()


def _refusal(done: subprocess.CompletedProcess[str], remedy: str) -> RunError:
    return RunError(
        " ".join(done.args[:5]), f"it ended with status {done.returncode}.{quoted_end(done.stderr)}", remedy
    )
