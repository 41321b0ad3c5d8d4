import shutil
import zipfile

from tests.support.processes import ROOT, run_python


def test_works_without_triton_and_imports_nothing_heavy():
    script = """
import sys
sys.modules["triton"] = None
import fusedml.cli
assert "torch" not in sys.modules
import torch
model = fusedml.models.BertForMaskedLM(fusedml.models.BertConfig.preset("tiny", vocab_size=9))
ids = torch.ones(1, 3, dtype=torch.int64)
model(ids, labels=ids).loss.backward()
print(sorted({"transformers", "sklearn", "matplotlib", "fusedml.kernels"} & set(sys.modules)))
"""
    assert run_python("-c", script) == "[]\n"


def test_the_wheel_holds_the_whole_package_and_runs_outside_the_checkout(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "fusedml", source / "fusedml", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source).as_posix() for path in source.glob("fusedml/**/*.*")}
    run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)

    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(installed)
    assert "fill-mask" in run_python("-m", "fusedml", "--help", cwd=installed)
