"""Whatever stops a run, --resume ends where an unbroken one would have."""

import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from fusedml.training.run_folder import RunFolder
from fusedml.training.trainer import Trainer
from tests.support.commands import SMALL, assert_one_line_error, files, fusedml, metrics, start, weights
from tests.support.text import story

pytestmark = pytest.mark.usefixtures("in_a_folder_with_a_corpus")
# Several epochs, with dropout.
RUN = ["pretrain", "corpus.txt", *SMALL, "--steps", 24, "--batch-tokens", 128, "--dropout", 0.1, "--save-every", 7]


@pytest.fixture(autouse=True)
def _short_text_and_no_plot(in_a_folder_with_a_corpus, monkeypatch):
    Path("corpus.txt").write_text(story(8))
    monkeypatch.setattr("fusedml.training.loop.plot_losses", lambda records, path: None)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_resumes_to_the_same(*flags, name="run"):
    if not Path("unbroken").exists():
        assert fusedml(*RUN, *flags, "--out", "unbroken").exit_code == 0
    assert fusedml(*RUN, *flags, "--out", name, "--resume").exit_code == 0
    torch.testing.assert_close(weights(Path(name)), weights(Path("unbroken")), rtol=0, atol=0)
    ours, theirs = ([each | {"tokens_per_second": 0} for each in metrics(Path(out))] for out in (name, "unbroken"))
    assert ours == theirs
    assert {path.name for path in Path(name).iterdir()} - {"loss.png"} == {
        path.name for path in Path("unbroken").iterdir()
    }


def interrupt_after(step, number, monkeypatch, *flags):
    take_step = Trainer.step

    def step_and_signal(trainer, *arguments):
        take_step(trainer, *arguments)
        if trainer.steps_taken == step:
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_and_signal)
        return fusedml(*RUN, *flags, "--out", "run")


@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGINT, []), (signal.SIGTERM, ["--precision", "float16", "--grad-accum", 2, "--objective", "mlm+nsp"])],
)
def test_a_signal_saves_a_checkpoint(number, flags, monkeypatch):
    result = interrupt_after(11, number, monkeypatch, *flags)
    assert result.exit_code == 128 + number
    assert "Stopped after step 12 of 24" in result.stdout
    assert {path.name for path in Path("run/checkpoints").rglob("*")} == {
        "step-12",
        "state.safetensors",
        "progress.json",
    }
    assert_one_line_error(fusedml(*RUN, *flags, "--out", "run"), "add --resume")
    assert_resumes_to_the_same(*flags)


def test_a_kill_at_any_change_to_the_folder(monkeypatch):
    """Copies the folder just before each rename and deletion, which is what a kill then would leave."""
    copies = []

    def copying(change):
        def copy_and_change(*arguments, **options):
            if Path("run").exists():
                copies.append(shutil.copytree("run", f"killed-{len(copies)}"))
            return change(*arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        assert fusedml(*RUN, "--save-every", 11, "--out", "run").exit_code == 0
    assert len(copies) > 12
    for name in copies:
        if Path(name, "checkpoints/step-11").exists():
            with Path(name, "metrics.jsonl").open("a") as file:
                file.write('{"step": 2')
        assert_resumes_to_the_same(name=name)


def test_a_real_kill():
    with start("-m", "fusedml", *RUN, "--save-every", 1, "--out", "run") as process:
        while process.poll() is None and not any(Path("run").glob("checkpoints/.step-1?")):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_resumes_to_the_same()


def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch):
    write = Path.write_bytes

    def write_until_full(path, content):
        if ".step-14" not in str(path):
            return write(path, content)
        write(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        assert_one_line_error(fusedml(*RUN, "--out", "run"), "No space left on device")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-7"]
    assert_resumes_to_the_same()


def test_max_minutes_leaves_a_model_and_a_checkpoint():
    assert "Stopped after step 1 of 24" in fusedml(*RUN, "--out", "run", "--max-minutes", 1e-9).stdout
    assert fusedml("fill-mask", "run", "[MASK]").exit_code == 0
    assert fusedml(*RUN, "--out", "run", "--resume").exit_code == 0
    assert fusedml(*RUN, "--out", "unbroken").exit_code == 0
    torch.testing.assert_close(weights(Path("run")), weights(Path("unbroken")), rtol=0, atol=0)

    before = files(Path("run"))
    assert "already finished" in fusedml(*RUN, "--out", "run", "--resume").stdout
    assert files(Path("run")) == before
    Path("run/model.safetensors").unlink()
    assert_one_line_error(fusedml(*RUN, "--out", "run", "--resume"), "its model.safetensors is gone")


def test_resuming_anything_else_is_refused(monkeypatch):
    interrupt_after(1, signal.SIGINT, monkeypatch)
    before = files(Path("run"))

    def assert_refused(message, *flags):
        assert_one_line_error(fusedml(*RUN, "--out", "run", "--resume", *flags), message)

    assert_refused("--lr was 0.00", "--lr", 0.5)
    assert_refused("--seed was 0 and is now 1; --steps was 24 and is now 25", "--steps", 25, "--seed", 1)
    assert_refused("the tokenizer (--tokenizer, --vocab-size or --cased) has changed", "--vocab-size", 50)
    assert_refused("the text has changed", "corpus.txt")
    folder = RunFolder(Path("run"), resume=True)
    with folder.claimed(json.loads(before[Path("run/run.json")])["settings"]):
        assert_refused("in use by a run that is still going")
    assert files(Path("run")) == before

    Path("run/checkpoints/step-2/state.safetensors").write_bytes(b"cut short")
    assert_refused("state.safetensors is damaged")
    Path("run/checkpoints/step-2/progress.json").write_text('{"format": 2}')
    assert_refused("is in format 2 and this fusedml reads 1")
    shutil.rmtree("run/checkpoints")
    assert_refused("its checkpoints are gone")
