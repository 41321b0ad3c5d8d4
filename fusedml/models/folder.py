"""A model folder in transformers' format, on disk or on the Hugging Face hub."""

import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
FORMAT_KEY, FORMAT_VERSION = "fusedml_format", 1

Source = str | os.PathLike[str]


def find_file(source: Source, name: str) -> Path | None:
    """The file in a local folder or else in the hub model of that name, or None if it has no such file."""
    if Path(source).is_dir():
        return path if (path := Path(source, name)).is_file() else None
    if not isinstance(source, str) or Path(source).exists():
        raise FileNotFoundError(f"{source} is not a folder")

    from huggingface_hub import errors, hf_hub_download  # slow to import, and most runs never need it

    try:
        return Path(hf_hub_download(source, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise FileNotFoundError(f"{source} is not a folder, nor the name of a hub model") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and its {name} could not be had from the Hugging Face hub"
        ) from error


def require_file(source: Source, name: str) -> Path:
    if (path := find_file(source, name)) is None:
        raise FileNotFoundError(f"{source} has no {name}")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_config(source: Source) -> dict[str, Any]:
    config = read_json(require_file(source, CONFIG))
    version = config.pop(FORMAT_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(f"{source} is in format {version} and this fusedml reads {FORMAT_VERSION}: upgrade it")
    return config


def read_weights(source: Source) -> dict[str, Tensor]:
    for name in (WEIGHTS, "pytorch_model.bin"):
        if path := find_file(source, name):
            return read_tensors(path)
        if index := find_file(source, f"{name}.index.json"):
            shards = sorted({Path(shard).name for shard in read_json(index).get("weight_map", {}).values()})
            return {
                key: tensor for shard in shards for key, tensor in read_tensors(require_file(source, shard)).items()
            }
    raise FileNotFoundError(f"{source} has no {WEIGHTS}")


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        # weights_only admits tensors and plain containers, and nothing that runs code.
        return torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or holds something other than weights") from error


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write does not say where."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{os.getpid()}.partial.{path.name}")
    try:
        with naming(path):
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def leftovers(folder: Path) -> list[Path]:
    """What `replacing` was writing when a process was killed."""
    return list(folder.glob(".[0-9]*.partial.*"))


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    with replacing(path) as partial:
        # Written from here, a full disk is an OSError and the file's permissions follow the umask.
        partial.write_bytes(safetensors.torch.save(on_host, metadata={"format": "pt"}))


def write_model(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / WEIGHTS, weights)
    write_json(folder / CONFIG, {**config, FORMAT_KEY: FORMAT_VERSION})
