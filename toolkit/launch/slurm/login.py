"""Keeping training off the machines that everyone logs in to."""

import os
import shlex
import socket
from contextlib import suppress
from fnmatch import fnmatchcase

from toolkit.errors import InputError
from toolkit.recipe.site import BUNDLED_SITES, LOCAL_SITES, read_site


def refuse_login_node(recipe: str) -> None:
    """A profile in ./slurm replaces the bundled one of its name."""
    if "SLURMD_NODENAME" in os.environ:  # Not the job's id, which salloc's shell on the login node has too.
        return
    profiles = {path.stem: path for folder in (BUNDLED_SITES, LOCAL_SITES) for path in sorted(folder.glob("*.yaml"))}
    for name, path in profiles.items():
        patterns: list[str] = []
        with suppress(InputError):  # A faulty profile is for the commands that use it to report.
            patterns = read_site(path).site.login_nodes
        if any(map(_is_this_host, patterns)):
            site = f"--site {shlex.quote(name)}"
            raise InputError(
                socket.gethostname(),
                f"{path.resolve()} lists this host under login_nodes, where nobody may train.",
                f"Queue the run with `toolkit submit {shlex.quote(recipe)} {site}` and the same overrides, "
                f"or get a compute node with `toolkit shell {site}`.",
            )


def _is_this_host(pattern: str) -> bool:
    host, pattern = socket.gethostname().lower(), pattern.lower()
    if fnmatchcase(host, pattern):
        return True
    # Looking the domain up can be slow, so it is done only for a host whose own name fits.
    name, _, domain = pattern.partition(".")
    return fnmatchcase(host.partition(".")[0], name) and (not domain or fnmatchcase(socket.getfqdn().lower(), pattern))
