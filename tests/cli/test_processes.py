"""Data-parallel runs, in real processes on gloo."""

import socket
from pathlib import Path

import pytest
import torch

from tests.support.commands import SMALL, metrics, start, weights

pytestmark = pytest.mark.usefixtures("in_a_folder_with_a_corpus")
RUN = ["-m", "fusedml", "pretrain", "corpus.txt", *SMALL, "--steps", 12, "--batch-tokens", 200, "--lr", 1e-3]
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finish(*processes):
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert not any(process.returncode for process in processes), outputs
    return outputs


def assert_same_run(name, other):
    torch.testing.assert_close(weights(Path(name)), weights(Path(other)), rtol=0, atol=1e-5)
    ours, theirs = (metrics(Path(each))[-1] | {"tokens_per_second": 0, "loss": 0} for each in (name, other))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_two_ranks_equal_one():
    flags = ["--objective", "mlm+nsp"]
    alone = start(*RUN, *flags, "--out", "one", **ON_CPU)
    together = start(*TORCHRUN, "--master-port", free_port(), *RUN, *flags, "--out", "two", "--grad-accum", 2, **ON_CPU)
    assert finish(alone, together)[1].count("Saved the model") == 1
    assert_same_run("two", "one")
    assert metrics(Path("two"))[0]["loss"] == pytest.approx(metrics(Path("one"))[0]["loss"], abs=1e-5)


def test_a_machine_without_the_text_joins_a_resumed_run(tmp_path, monkeypatch):
    finish(start(*RUN, "--out", "one", **ON_CPU), start(*RUN, "--out", "two", "--max-minutes", 1e-9, **ON_CPU))
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", **ON_CPU}
    leader = start(*RUN, "--out", "two", "--resume", RANK="0", **meeting)
    (tmp_path / "elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        other = start(*RUN, "--out", "two", "--resume", RANK="1", FUSEDML_CACHE="cache", **meeting)
    assert "Resuming after step 1" in finish(leader, other)[0]
    assert_same_run("two", "one")
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["cache"]


def test_processes_with_different_settings_are_refused():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", **ON_CPU}
    processes = [start(*RUN, "--out", "run", "--seed", rank, RANK=str(rank), **meeting) for rank in range(2)]
    assert all("the processes differ in --seed" in process.communicate(timeout=200)[0] for process in processes)
    assert not Path("run").exists()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_follow_one():
    flags = ["--precision", "float32"]
    finish(
        start(*RUN, *flags, "--out", "one"),
        start(*TORCHRUN, "--master-port", free_port(), *RUN, *flags, "--out", "two"),
    )
    assert_same_run("two", "one")
