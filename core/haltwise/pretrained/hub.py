"""Another library's model, as files: a folder, or a name on the Hugging Face Hub."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, final

import torch
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor
from tqdm.auto import tqdm

from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.textfiles import read_text

_CONFIG = "config.json"
_SMALL_FILES = ("*.json", "*.txt", "*.model")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ON_THE_HUB = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(\w[\w./-]*))?")
_OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@final
class Pretrained:
    """Only its config is fetched at first, so that an unsupported model is refused quickly. No code from it runs."""

    def __init__(self, name: str) -> None:
        """A name on the Hub may end in `@` and a branch, a tag or a commit."""
        self._is_local = (path := Path(name).expanduser()).exists()
        if self._is_local:
            self.name, self._revision = str(path.absolute()), None
        elif match := _ON_THE_HUB.fullmatch(name):
            self.name, self._revision = match.groups()
        else:
            raise HaltwiseError(f"{name}: there is no such folder, and it is no name on the Hugging Face Hub.")
        folder = Path(self.name) if self._is_local else self._fetch_config()
        if not self._is_local:
            self._revision = folder.name  # A snapshot is named for its commit, from which all other files then come.
        self.config: dict[str, Any] = _read_json(folder / _CONFIG)
        if not self.config:
            raise HaltwiseError(f"{name} has no {_CONFIG}. Give the folder that `save_pretrained` wrote, or a name.")

    @property
    def reference(self) -> str:
        """What finds these very files again: the folder, or `name@commit`."""
        return f"{self.name}@{self._revision}" if self._revision else self.name

    def may_lack(self, file: str) -> bool:
        """Whether only the Hub could tell if it has this file, and cannot be reached."""
        if self._is_local or (self.folder / file).exists():
            return False
        try:
            hf_hub_download(self.name, file, revision=self._revision)
        except (EntryNotFoundError, OSError) as error:
            has_answered = isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404
            is_known = has_answered or try_to_load_from_cache(self.name, file, revision=self._revision) is not None
            return isinstance(error, LocalEntryNotFoundError) and not is_known
        return False

    @cached_property
    def folder(self) -> Path:
        """With all but the weights."""
        return self._fetch(_SMALL_FILES)

    def settings(self, file: str) -> dict[str, Any]:
        """One of its JSON files, or nothing if it has none."""
        return _read_json(self.folder / file)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """In float32, by their names in the files, less the model type that a model with a head puts first."""
        found: dict[str, Tensor] = {}
        for file in self._weight_files():
            try:
                found |= load_file(file) if file.suffix != ".bin" else torch.load(file, "cpu", weights_only=True)
            except Exception as error:
                raise HaltwiseError(f"{file} is damaged or missing, or holds more than weights.") from error
        prefix = f"{self.config.get('model_type', '').replace('xlm-', '')}."
        return {_renamed(name.removeprefix(prefix)): weight.float() for name, weight in found.items()}

    def take(self, layers: Mapping[str, str | Sequence[str]], prefix: str = "") -> dict[str, Tensor]:
        """The weights and biases of its layers, under our names. Several are stacked, and a missing bias is zero."""
        taken: dict[str, Tensor] = {}
        for ours, theirs in layers.items():
            names = [prefix + each for each in ([theirs] if isinstance(theirs, str) else theirs)]
            weights = [self.weights[f"{name}.weight"] for name in names]
            biases = [self.weights.get(f"{n}.bias", torch.zeros(len(w))) for n, w in zip(names, weights, strict=True)]
            taken |= {f"{ours}.weight": torch.cat(weights), f"{ours}.bias": torch.cat(biases)}
        return taken

    def has_architecture(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.config.get("architectures") or ())

    def labels(self, count: int) -> list[str]:
        """The names of a head's outputs, in their order."""
        names = self.config.get("id2label") or {}
        return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]

    def load(self, auto_class: str, **options: Any) -> Any:
        """Through transformers: `load("AutoTokenizer")`."""
        if auto_class.startswith("AutoModel"):
            self._weight_files()
            options = {"dtype": torch.float32, **options}
        with quiet_transformers() as transformers:
            try:
                return getattr(transformers, auto_class).from_pretrained(
                    self.folder, trust_remote_code=False, **options
                )
            except Exception as error:
                raise HaltwiseError(f"transformers' {auto_class} cannot load it: {_first_line(error)}") from error

    def _weight_files(self) -> list[Path]:
        """Those that transformers reads: one file, or the shards that its index lists. Others are left alone."""
        for whole in _WEIGHT_FILES:
            if (file := self._fetch([whole]) / whole).is_file():
                return [file]
            if shards := sorted(set(self.settings(f"{whole}.index.json").get("weight_map", {}).values())):
                folder = self._fetch(shards)
                return [folder / each for each in shards]
        raise HaltwiseError("it has no weights: neither model.safetensors nor pytorch_model.bin.")

    def _fetch(self, patterns: Sequence[str]) -> Path:
        if self._is_local:
            return Path(self.name)
        with self._fetching():
            options: Any = {"revision": self._revision, "allow_patterns": list(patterns), "tqdm_class": _Bar}
            return Path(snapshot_download(self.name, **options))

    def _fetch_config(self) -> Path:
        """As transformers does, so that a name means the same commit to both, also through a mirror."""
        with self._fetching():
            return Path(hf_hub_download(self.name, _CONFIG, revision=self._revision)).parent

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise HaltwiseError(
                f"{self.reference} is no folder, and could not be fetched from the Hugging Face Hub. Check its "
                f"spelling, and log in if it is private or gated. ({_first_line(error)})"
            ) from error


class _Bar(tqdm):  # type: ignore[type-arg]
    """Shown only for a download that takes a while."""

    def __init__(self, *given: Any, name: object = None, **options: Any) -> None:
        options |= {"delay": 2, "leave": False, "disable": None}
        super().__init__(*given, **options)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Its report of unused weights is about a head that we left out on purpose."""
    try:
        import transformers
    except ImportError as error:
        raise HaltwiseError("this needs the `pretrained` extra: pip install 'transformers>=5,<6'.") from error
    logs: Any = transformers.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def _renamed(name: str) -> str:
    return next((name.removesuffix(old) + new for old, new in _OLD_NORMS.items() if name.endswith(old)), name)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(read_text(path)) if path.is_file() else {}
    except ValueError as error:
        raise HaltwiseError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise HaltwiseError(f"{path} must hold a JSON object.")
    return settings


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") + "."
