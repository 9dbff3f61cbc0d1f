"""Where a submitted job's logs go."""

import getpass
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import Problem
from toolkit.launch.slurm.prerequisites import expanded
from toolkit.launch.slurm.probe import describe_path
from toolkit.launch.slurm.script import log_patterns
from toolkit.recipe.site import LoadedSite, Site


@dataclass(frozen=True)
class Logs:
    patterns: dict[str, str]
    """By sbatch option, with variables filled in and `%` fields as written."""

    @classmethod
    def of(cls, site: Site, variables: Mapping[str, str]) -> "Logs":
        # A `%` in a variable's value is no field.
        escaped = {name: value.replace("%", "%%") for name, value in variables.items()}
        patterns = {option: expanded(pattern, escaped) for option, pattern in log_patterns(site).items()}
        return cls({option: pattern for option, pattern in patterns.items() if pattern})

    def folder(self, option: str = "output") -> Path:
        """As far as it is the same for every job."""
        fixed = re.match(r"(?:[^%]|%%)*", self.patterns.get(option, ""))
        return Path(f"{fixed[0] if fixed else ''}x".replace("%%", "%")).parent

    def make_folders(self) -> None:
        for option in self.patterns:
            self.folder(option).mkdir(parents=True, exist_ok=True)

    @property
    def options(self) -> dict[str, str]:
        """Given these, SLURM adds its own messages to the log. Where it could not open one, the script does."""
        folders = (str(Path(pattern).parent).replace("%%", "") for pattern in self.patterns.values())
        can_open = not any("%" in folder for folder in folders) and "\\" not in "".join(self.patterns.values())
        return self.patterns if can_open and "output" in self.patterns else {}

    @property
    def of_array(self) -> str:
        return f"{str(self.folder()).replace('%', '%%')}/%x-%A_%a.out"

    def path(self, job_id: str, job_name: str) -> str | None:
        """A node's name stays `%N` until the job starts."""
        fields = {"j": job_id, "x": job_name, "u": getpass.getuser(), "%": "%"}
        pattern = self.patterns.get("output")
        return pattern and str(Path(re.sub(r"%(.)", lambda field: fields.get(field[1], field[0]), pattern)).absolute())


def unwritable_folders(loaded: LoadedSite, variables: Mapping[str, str]) -> Iterator[Problem]:
    """Without these a job ends at once, and leaves no log to say why."""
    logs, here = Logs.of(loaded.site, variables), Path.cwd()
    if Path(chdir := loaded.site.sbatch.get("chdir", here)).resolve() != here:
        cause = f"The job would start in {chdir}, and the recipe's relative paths are checked from {here}."
        yield Problem(loaded.place("sbatch.chdir"), cause, "Run this command in that folder, or remove `chdir`.")
    elif not os.access(here, os.W_OK):
        cause = "A job keeps its notes in the working directory, which is not writable."
        yield Problem(str(here), cause, "Run this command in a folder of your own.")
    for option in logs.patterns:
        found = describe_path(str(folder := logs.folder(option).absolute()))
        if not (found["writable"] and Path(found["nearest"]).is_dir()):
            cause = f"The log folder {folder} cannot be made: {found['nearest']} is not a folder that you may write to."
            yield Problem(loaded.place(f"sbatch.{option}"), cause, "Choose another folder for the logs.")
