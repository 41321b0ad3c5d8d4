"""Running the command line, in this process or in others."""

import json
import os
import subprocess
import sys

from safetensors.torch import load_file
from typer.testing import CliRunner

from fusedml.cli import app
from tests.support.processes import ROOT

SMALL = ["--preset", "tiny", "--seq-len", "16", "--batch-tokens", "32", "--steps", "2"]


def fusedml(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def start(*arguments, **environment):
    """Python, with these arguments. One thread, like a test worker, so that sums are added in the same order."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(folder / "model.safetensors")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_one_line_error(result, message):
    assert result.exit_code == 1
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr
