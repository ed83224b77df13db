"""Runs the examples of the README and the docs.

Each page gets a new directory with configs/ and the files of tests/support/sample_tables.py. Its `sh` and
`python` blocks run there in order, and a `yaml` block that starts with `# NAME.yaml` is saved under that
name. A `bash` block installs software or needs a cluster, so its mpigbdt commands are only parsed.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mpigbdt
from mpigbdt.cli.main import COMMANDS, run_command
from mpigbdt.parallel.communicator import Communicator
from tests.support.launch import ENVIRONMENT, MPIRUN, ROOT
from tests.support.sample_tables import write_samples

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELL_PRELUDE = f'set -e; mpirun() {{ command {MPIRUN} "$@"; }}\n'  # This selects the launcher.
COMPILE_COMMANDS = {  # Each links a program on stdin with the export houses.c.
    "c": "cc houses.o -x c - -lm",
    "fortran": "gfortran houses_module.f90 houses.o -ffree-form -x f95 -",
}

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page):
    """Return the language and the code of each fenced block of the Markdown file `page`."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@parametrize_pages
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    write_samples(tmp_path)
    mpigbdt.train("houses.yaml")
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    namespace = {}
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml" and (name_match := re.match(r"# (\S+\.yaml)\n", code)):
            Path(name_match[1]).write_text(code, encoding="utf-8")
        elif language == "sh":
            process = subprocess.run(
                ["bash", "-c", SHELL_PRELUDE + code],
                env={**os.environ, **ENVIRONMENT, "PATH": search_path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert process.returncode == 0, code + process.stderr
        elif language in COMPILE_COMMANDS:
            if shutil.which(COMPILE_COMMANDS[language].split()[0]):
                command = f"cc -c houses.c && {COMPILE_COMMANDS[language]} && ./a.out"
                subprocess.run(command, shell=True, input=code, text=True, check=True, timeout=300)
        else:
            assert language in ("bash", "text", "yaml", "json"), f"unknown language {language!r}:\n{code}"


@parametrize_pages
def test_commands_for_clusters_are_well_formed(page, monkeypatch):
    monkeypatch.setattr("typer.core.TyperCommand.invoke", lambda *_: None)
    for language, code in find_code_blocks(page):
        if language != "bash":
            continue
        joined_code = code.replace("\\\n", "")
        for line in re.findall(r"(?:^|[ /])mpigbdt ([a-z]+\b[^\n#|>&;]*)", joined_code, re.MULTILINE):
            if line.split()[0] in COMMANDS:
                run_command(shlex.split(line), Communicator())


@parametrize_pages
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_of_a_command_has_a_well_formed_example(name, monkeypatch, capsys):
    run_command([name, "--help"], Communicator())
    examples = re.findall(rf"mpigbdt ({name}\b[^\n#|>]*)", capsys.readouterr().out.partition("Example")[2])
    assert examples
    monkeypatch.setattr("typer.core.TyperCommand.invoke", lambda *_: None)
    for example in examples:
        run_command(shlex.split(example), Communicator())
