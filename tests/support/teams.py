"""Lets the interpreter run a kernel whose programs wait for each other, by giving each program a thread."""

import inspect
import threading
from contextlib import contextmanager
from unittest import mock

import triton.language as tl  # noqa: F401  the interpreter looks for it among a kernel's globals
from triton.runtime import interpreter

from fusedml.kernels import settings
from fusedml.kernels.recurrence import teams

_PATIENCE_SECONDS = 60


def _threaded(program, own, failures):
    threads, builder = [], interpreter.interpreter_builder

    def run(index, arguments):
        own.index = index
        try:
            program(**arguments)
        except Exception as error:  # noqa: BLE001  raised again in the launching thread
            failures.append(error)

    def start(**arguments):
        threads.append(threading.Thread(target=run, args=(own.index, arguments), daemon=True))
        if own.index[0] == builder.grid_dim[0] - 1:
            # The last first, so that no order can be relied on.
            for thread in reversed(threads):
                thread.start()
            for thread in threads:
                thread.join(_PATIENCE_SECONDS)
                if failures or thread.is_alive():
                    raise (failures[0] if failures else TimeoutError("the programs are deadlocked"))

    start.__signature__ = inspect.signature(program)
    return start


@contextmanager
def teams_of_several(multiprocessors):
    """Makes even a narrow layer share its units out, as a wide one does on a GPU of this size."""
    own, launch = threading.local(), interpreter.GridExecutor.__call__

    def launch_together(executor, *args, **kwargs):
        if kwargs.get("launch_cooperative_grid"):
            assert executor.grid[0] <= multiprocessors, "a cooperative launch has to fit on the GPU"
            executor.fn = _threaded(executor.fn, own, [])
        return launch(executor, *args, **kwargs)

    index = property(lambda _: own.index, lambda _, value: setattr(own, "index", value))
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_together),
        mock.patch.object(interpreter.InterpreterBuilder, "grid_idx", index, create=True),
        mock.patch.object(teams, "gpu_of", return_value=settings.Gpu("several", 90, multiprocessors)),
        mock.patch.object(teams, "_MOST_UNITS_ALONE", 0),
    ):
        yield
