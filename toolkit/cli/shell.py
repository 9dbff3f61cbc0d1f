"""`toolkit shell`."""

import os
import sys

from toolkit.cli.submit import GpusPerNodeOption, SiteOption, TimeOption


def shell(site: SiteOption, gpus_per_node: GpusPerNodeOption = None, time: TimeOption = None) -> None:
    """Open a shell on one compute node, in the site's environment."""
    from toolkit.workflows.shell import shell_command

    flags = {"gpus_per_node": gpus_per_node, "time": time}
    command, environment = shell_command(site, flags, is_terminal=sys.stdin.isatty() and sys.stdout.isatty())
    os.execvpe(command[0], command, environment)
