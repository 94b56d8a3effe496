"""A model's files, in a folder or on the Hugging Face hub."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError, Location
from grouphead.formats.tensor_files import Tensors, glance_at
from grouphead.spec.files import expand_path, read_text, require_folder
from grouphead.spec.net import HUB_SCHEME

CONFIG, PREPROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
SMALL_FILES = (
    CONFIG,
    PREPROCESSOR,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)

_INDEX = f"{WEIGHTS}.index.json"
_ADDRESS = re.compile(r"(?P<name>([\w.-]+/)?[\w.-]+)/?(@(?P<revision>[\w./-]+))?", re.ASCII)
_LARGEST_JSON = 64 * 2**20
_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Repository:
    """`folder` has the small files. Those of `hub_name` are at the commit that names the folder."""

    source: str
    where: Location | None
    folder: Path
    hub_name: str | None = None

    def error(self, message: str) -> InputError:
        return InputError(f'model "{self.source}": {message}', self.where)

    def unsupported(self, cause: str) -> InputError:
        return self.error(
            f"{cause}; to use it all the same, export it to ONNX with torch.onnx.export, and give "
            "the .onnx file"
        )

    def small_files(self) -> dict[str, Path]:
        return {name: path for name in SMALL_FILES if (path := self.folder / name).is_file()}

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists():
            raise self.error(f"it has no {name}; give a model that timm or transformers saved")
        try:
            value = json.loads(read_text(path, self.where, _LARGEST_JSON))
        except (json.JSONDecodeError, RecursionError) as error:
            raise self.error(f'"{path}" is not valid JSON ({error}); copy it again') from None
        if not isinstance(value, dict):
            raise self.error(f'"{path}" must hold a JSON object; copy it again')
        return value

    def tensors(self) -> Tensors:
        """The floating-point tensors, as float32. Any other stands as an empty array."""
        tensors: Tensors = {}
        for name in self._weight_files():
            tensors |= _read_floats(self._fetch(name))
        return tensors

    def _weight_files(self) -> list[str]:
        if (self.folder / WEIGHTS).exists() or not (self.folder / _INDEX).exists():
            return [WEIGHTS]
        shards = self.read_json(_INDEX).get("weight_map")
        names = list(shards.values()) if isinstance(shards, dict) else []
        if not names or not all(isinstance(n, str) and Path(n).name == n for n in names):
            raise self.error(f"the weight_map of {_INDEX} must name files beside it; copy it again")
        return sorted(set(names))

    def _fetch(self, name: str) -> Path:
        if (path := self.folder / name).exists():
            return path
        missing = f"it has no {name}; " + (
            "pickled weights such as pytorch_model.bin are never read, so save it again with "
            "transformers' save_pretrained or timm's save_for_hf"
            if name == WEIGHTS
            else f"copy all the files that {_INDEX} lists"
        )
        if self.hub_name is None:
            raise self.error(missing)
        from huggingface_hub import hf_hub_download

        with _explaining_hub(self, missing):
            return Path(hf_hub_download(self.hub_name, name, revision=self.folder.name))


def open_repository(source: str, where: Location | None) -> Repository:
    """Of a model on the hub, this fetches only the small files."""
    repository = Repository(source, where, expand_path(source))
    if not source.startswith(HUB_SCHEME):
        require_folder(repository.folder, where)
        return repository
    if not (address := _ADDRESS.fullmatch(source.removeprefix(HUB_SCHEME))):
        raise repository.error(
            f"write it as {HUB_SCHEME}OWNER/NAME, or {HUB_SCHEME}OWNER/NAME@REVISION"
        )
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        """Otherwise a bar shows even when all the files are in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    unknown = "the hub has no such model" + (" or revision" if address["revision"] else "")
    with _explaining_hub(repository, f"{unknown}; check the spelling"):
        folder = snapshot_download(
            address["name"],
            revision=address["revision"],
            allow_patterns=[*SMALL_FILES, _INDEX],
            tqdm_class=Hidden,
        )
    return Repository(source, where, Path(folder), address["name"])


@contextmanager
def _explaining_hub(repository: Repository, not_found: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError

    try:
        yield
    except HFValidationError as error:
        raise repository.error(f"that is not a model's name on the hub ({error})") from None
    except GatedRepoError:
        raise repository.error(
            "it is gated; accept its terms on its page at the hub, and set HF_TOKEN to your token"
        ) from None
    # Its HTTP client, and so the classes of its errors, differ between the library's releases.
    except Exception as error:
        raise repository.error(_explain(error, not_found)) from None


def _explain(error: BaseException, not_found: str) -> str:
    cause = error.__cause__ or error
    responses = (getattr(each, "response", None) for each in (error, cause))
    status = next((each.status_code for each in responses if each is not None), None)
    if status == 404:
        return not_found
    if status in (401, 403):
        return (
            f"the hub has no such model, or does not let you read it (HTTP {status}); check the "
            "spelling, and for a private model set HF_TOKEN to your token"
        )
    if isinstance(error, OSError) and error.filename:
        return (
            f'cannot write "{error.filename}": {error.strerror}; set HF_HOME to a folder with room'
        )
    reason = f"HTTP {status}" if status else str(cause).strip().partition("\n")[0].rstrip(".")
    return (
        f"it is not in the cache, and the hub cannot be reached ({reason or type(cause).__name__})"
        "; check the network and HF_HUB_OFFLINE, or give a folder with the model's files"
    )


def _read_floats(path: Path) -> Tensors:
    """The library checks the file, but cannot give bfloat16 to NumPy, and copies what it gives."""
    with glance_at(path):
        content = np.memmap(path, np.uint8, "c").view(np.ndarray)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return {key: _floats(entry, content[start:]) for key, entry in header.items()}


def _floats(entry: dict[str, Any], content: NDArray[np.uint8]) -> NDArray[np.float32]:
    if entry["dtype"] not in _STORED_AS or not math.prod(entry["shape"]):
        return np.zeros(0, np.float32)
    values = content[slice(*entry["data_offsets"])].view(_STORED_AS[entry["dtype"]])
    if entry["dtype"] == "BF16":
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return np.require(values, np.float32, "A").reshape(entry["shape"])
