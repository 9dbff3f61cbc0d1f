"""Running a script on every host of a pod, and learning how each of them fared."""

import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from toolkit.errors import RunError
from toolkit.launch.tpu.gcloud import Gcloud, quoted_end

Answer = dict[str, str]

_MOST_CONNECTIONS = 16
_ANSWER = re.compile(r"^toolkit-answer (\S+) ?(.*?)\r?$\n?", re.MULTILINE)
_PREAMBLE = """\
set -euo pipefail
mkdir -p ~/toolkit-pod && cd ~/toolkit-pod
answer() { printf "\\ntoolkit-answer %s %s\\n" "$1" "${2-}"; }
"""
# gcloud connects again after a failure, and by then a part of standard input may be gone.
_READ_VARIABLES = """\
while IFS= read -r -d "" pair; do export "$pair"; done
[ "${TOOLKIT_VARIABLES-}" = complete ] || { echo "The variables did not arrive."; exit 1; }
"""


@dataclass(frozen=True)
class Hosts:
    gcloud: Gcloud
    node_id: str
    count: int

    def run(self, script: str, task: str, remedy: str, variables: Mapping[str, str] | None = None) -> list[Answer]:
        """What each host's script said with `answer KEY VALUE`. `variables` reach it on standard input alone."""
        command = shlex.join(["bash", "-c", f"{_PREAMBLE}{_READ_VARIABLES * bool(variables)}{script}answer done"])
        outputs = self._on_each(command, variables) if variables else self._on_all(command)
        if self.gcloud.dry_run:
            return []
        answers = [dict(_ANSWER.findall(output)) for output in outputs]
        if failed := [worker for worker, answer in enumerate(answers) if "done" not in answer]:
            said = quoted_end(_ANSWER.sub("", outputs[failed[0]]))
            remedy += f"\n  To look around there: {self._login(failed[0])}"
            raise RunError(self.name(failed), f"could not {task}. Worker {failed[0]} said:{said}", remedy)
        return answers

    def send(self, *files: Path) -> None:
        words = ("tpu-vm", "scp", *map(str, files), f"{self.node_id}:toolkit-pod/", "--worker=all")
        self.gcloud.run(*words, remedy="Repeat the command.")

    def show(self, script: str, worker: int) -> None:
        words = ("tpu-vm", "ssh", self.node_id, f"--worker={worker}", f"--command={shlex.join(['bash', '-c', script])}")
        self.gcloud.run(*words, remedy="If the pod was preempted, repeat `toolkit tpu train`.", is_shown=True)

    def name(self, workers: Iterable[int]) -> str:
        numbers = list(map(str, workers))
        return f"{self.node_id}, worker{'s' * (len(numbers) > 1)} {', '.join(numbers)}"

    def _login(self, worker: int) -> str:
        place = f"--project={self.gcloud.project} --zone={self.gcloud.zone}"
        return f"gcloud compute tpus tpu-vm ssh {self.node_id} {place} --worker={worker}"

    def _on_all(self, command: str) -> list[str]:
        with TemporaryDirectory() as folder:
            logs = [] if self.gcloud.dry_run else [f"--output-directory={folder}"]
            done = self.gcloud.attempt("tpu-vm", "ssh", self.node_id, "--worker=all", f"--command={command}", *logs)
            said = defaultdict(str, {path.stem: path.read_text(errors="replace") for path in Path(folder).iterdir()})
        return [said[str(worker)] or done.stderr for worker in range(self.count)]

    def _on_each(self, command: str, variables: Mapping[str, str]) -> list[str]:
        """Under --worker=all the connections would share one standard input."""
        given = "".join(f"{name}={value}\0" for name, value in {**variables, "TOOLKIT_VARIABLES": "complete"}.items())

        def connect(worker: int) -> subprocess.CompletedProcess[str]:
            words = ("tpu-vm", "ssh", self.node_id, f"--worker={worker}", f"--command={command}")
            return self.gcloud.attempt(*words, given=given)

        with ThreadPoolExecutor(1 if self.gcloud.dry_run else _MOST_CONNECTIONS) as pool:
            return [f"{done.stderr}\n{done.stdout}" for done in pool.map(connect, range(self.count))]
