"""Runs the tests on CUDA, in parallel processes, and the kernels under compute-sanitizer where it is installed.

Any other arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_ROOT = Path(__file__).parents[1]
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:benchmark", "-p", "no:cacheprovider"]
# What never touches the GPU is left to `make test`.
_TESTS = ["tests", "--ignore=tests/kernels/test_compilation.py", "--ignore=tests/test_package.py"]
# Each operation's forward and backward at a tiny size, since the sanitizer is a hundred times slower.
_SANITIZED = ["tests/kernels/test_every_operation.py", "tests/optim", "-k", "overwrites or (layout and triton)"]
_SANITIZER_SECONDS = 200
_GIB_FOR_EACH_WORKER = 4


def _find_sanitizer() -> str | None:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def sanitizer_verdict(code: int, output: str) -> str:
    if code == 0:
        return "passed"
    if code == 124:
        return f"not finished in {_SANITIZER_SECONDS} s"
    # Hosted GPUs often withhold the debugging interface that it needs.
    return "cannot run on this device" if "Device not supported" in output else "FAILED"


def check(workers: int, sanitizer: str | None, arguments: list[str]) -> dict[str, str]:
    verdicts = {} if sanitizer else {"compute-sanitizer": "not installed"}
    with tempfile.TemporaryDirectory() as logs:
        running = {}
        for tool in ("memcheck", "racecheck") if sanitizer else ():
            command = ["timeout", str(_SANITIZER_SECONDS), str(sanitizer), f"--tool={tool}", "--error-exitcode=1"]
            command += ["--report-api-errors=no"] if tool == "memcheck" else []  # torch makes some, and handles them
            command += ["--kernel-name", "regex=^_[a-z_]+_kernel$", *_PYTEST, *_SANITIZED]
            # With torch's pooled memory, a stray access would land in the pool and go unseen.
            environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            with Path(logs, tool).open("w") as log:
                running[tool] = subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=log, stderr=log)

        # A worker whose kernel crashed exits, and a new one takes over. Other --dist modes would retry that test.
        parallel = [f"--numprocesses={workers}", "--dist=load", "--max-worker-restart=200"]
        failed = subprocess.call([*_PYTEST, *_TESTS, *parallel, *arguments], cwd=_ROOT)
        verdicts["tests"] = "FAILED" if failed else "passed"
        for tool, process in running.items():
            code, output = process.wait(), Path(logs, tool).read_text(errors="replace")
            verdicts[tool] = sanitizer_verdict(code, output)
            if verdicts[tool] == "FAILED":
                print(output[-6000:])
    return verdicts


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        return print(__doc__)
    if not torch.cuda.is_available():
        sys.exit("No GPU found. `make test` checks the kernels in Triton's interpreter instead.")
    room = torch.cuda.mem_get_info()[0] // (_GIB_FOR_EACH_WORKER << 30)
    verdicts = check(max(min(len(os.sched_getaffinity(0)), room, 16), 1), _find_sanitizer(), sys.argv[1:])
    print(f"\nOn {torch.cuda.get_device_name()}:")
    for name, verdict in verdicts.items():
        print(f"  {name}: {verdict}")
    sys.exit("FAILED" in verdicts.values())


if __name__ == "__main__":
    main()
