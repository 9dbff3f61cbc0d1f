"""Weights & Biases, in a process of its own.

Its client takes over the standard streams, interrupts the main thread, and at exit waits for its server without end.
"""

import json
import netrc
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from configparser import ConfigParser
from configparser import Error as ConfigError
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ruamel.yaml import YAML

from toolkit.console import say
from toolkit.errors import InputError
from toolkit.recipe.dump import dump_recipe
from toolkit.recipe.schema import Recipe
from toolkit.recipe.training import TrainingConfig
from toolkit.runs.folder import RunFolder
from toolkit.storage import local_cache

_PROGRAM = Path(__file__).with_name("wandb_process.py")
_FORBIDDEN_IN_PROJECT = "/\\#?%:"


def _setting(name: str) -> str | None:
    """From the environment, or from the files that `wandb offline` and `wandb login --host` write."""
    files = ConfigParser(interpolation=None)
    with suppress(ConfigError):
        files.read([Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"), "settings").expanduser()])
        files.read(["wandb/settings"])
    return os.environ.get(f"WANDB_{name.upper()}") or files.get("default", name, fallback=None)


def _project(training: TrainingConfig) -> str:
    return training.project or _setting("project") or "toolkit"


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(_setting("base_url") or "https://api.wandb.ai").netloc
    try:
        return netrc.netrc(Path(os.environ.get("NETRC", "~/.netrc")).expanduser()).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False


def check_wandb(training: TrainingConfig) -> None:
    project, mode = _project(training), _setting("mode") or "online"
    if len(project) > 128 or set(project) & set(_FORBIDDEN_IN_PROJECT):
        raise InputError(
            "training.project",
            f"Weights & Biases does not accept `{project}`.",
            f"Use up to 128 characters, and none of {' '.join(_FORBIDDEN_IN_PROJECT)}",
        )
    if mode not in ("online", "run", "offline", "dryrun"):
        raise InputError(
            "$WANDB_MODE",
            f"the mode is `{mode}`, but training.report_to asks for a run in Weights & Biases.",
            "Set it to online or offline, or take wandb out of training.report_to.",
        )
    if mode in ("online", "run") and not _has_key():
        raise InputError(
            "training.report_to",
            "Weights & Biases has no key here.",
            "Run `wandb login` or set WANDB_API_KEY; or set WANDB_MODE=offline, and `wandb sync` the run later.",
        )


class WandB:
    """The run there has the id of the run here, so every launch adds to the same one."""

    def __init__(self, recipe: Recipe, folder: RunFolder, run_id: str) -> None:
        self._recipe = recipe
        self._folder = folder
        self._run_id = run_id
        self._process: subprocess.Popen[bytes] | None = None

    def open(self, next_step: int) -> int:
        training = self._recipe.training
        root = os.environ.get("WANDB_DIR") or (str(local_cache()) if self._folder.is_remote else self._folder.path())
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the process.
        self._process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={"WANDB_ERROR_REPORTING": "false", **os.environ},
            start_new_session=True,
        )
        options = {
            "id": self._run_id,
            "name": training.run_name or _setting("name") or self._folder.path().rpartition("/")[2],
            "project": _project(training),
            "mode": _setting("mode") or "online",
            "dir": root,
            "config": YAML(typ="safe", pure=True).load(dump_recipe(self._recipe)),  # The dump holds no secret.
        }
        self._send(options)
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise self._failure()
        answer = json.loads(line)
        sync = f"offline. To upload: wandb sync {shlex.quote(f'{root}/wandb')}/offline-run-*-{self._run_id}"
        say(f"Weights & Biases: {answer['url'] or sync}")
        return answer["next_step"]

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        self._send([step, scalars])

    def flush(self) -> None:
        """Each step is sent at once."""

    def finish(self) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.close()
        if self._process.wait():
            raise self._failure()

    def abandon(self) -> None:
        if self._process is None:
            return
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._output)):
            with suppress(OSError):
                stream.close()

    def _send(self, message: Any) -> None:
        assert self._process and self._process.stdin
        try:
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        except BrokenPipeError as error:
            raise self._failure() from error

    def _failure(self) -> RuntimeError:
        assert self._process
        status = self._process.wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines and status > 0 else f"its process ended with status {status}"
        key = os.environ.get("WANDB_API_KEY")
        return RuntimeError(cause.replace(key, "***") if key else cause)
