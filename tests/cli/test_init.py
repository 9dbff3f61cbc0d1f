import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "toolkit", *arguments], capture_output=True, text=True, **options)


def test_init_copies_everything_and_keeps_edits(tmp_path):
    assert run("init", cwd=tmp_path).returncode == 0
    for folder in ("recipes", "accelerate_configs", "slurm"):
        copies, originals = (
            {p.name: p.read_bytes() for p in (root / folder).iterdir()} for root in (tmp_path, CHECKOUT)
        )
        assert copies == originals

    (tmp_path / "recipes/demo.yaml").write_text("mine")
    (tmp_path / "slurm/turpan.sh").unlink()
    again = run("init", tmp_path)
    assert (tmp_path / "recipes/demo.yaml").read_text() == "mine"
    assert "demo.yaml differs" in again.stderr
    assert (tmp_path / "slurm/turpan.sh").exists()


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "slurm").touch()
    result = run("init", tmp_path)
    assert result.returncode == 2
    assert "slurm cannot be written" in result.stderr


def test_the_version_is_that_of_the_distribution():
    (setup := ConfigParser()).read(CHECKOUT / "setup.cfg")
    assert run("--version").stdout == f"toolkit {setup['metadata']['version']}\n"


def test_the_shell_completes_commands_and_bundled_recipes():
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1), "_TOOLKIT_COMPLETE": "complete_bash"}
        return run(env=words).stdout.split()

    assert complete("toolkit sub") == ["submit"]
    assert complete("toolkit train shakes") == ["shakespeare-char", "shakespeare-char-fast"]
