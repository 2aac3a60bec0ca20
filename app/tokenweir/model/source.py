"""Find a model's folder: on this machine, or on the hub and from there in its cache."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tokenweir.errors import SetupError

Shape = TypeVar("Shape")

NAME_THE_MODEL = "give the model's hub id or folder with --model (`tokenizer:` in the config)"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
HUB_CACHE_PATH = re.compile(r"models--(?P<repo>[^/\\]+)[/\\]snapshots[/\\](?P<commit>[0-9a-f]+)[/\\]?$")


class HubUnreachableError(SetupError):
    """The hub did not answer. Unlike other faults in the setup, this one may pass by itself."""


@dataclass(frozen=True)
class Folder:
    path: Path
    repo: str | None = None  # if set, `path` is a snapshot in the hub's cache, named after its commit

    def __str__(self) -> str:
        if self.repo:
            return f"{self.repo}@{self.path.name[:8]}"
        return str(self.path)

    def has(self, name: str) -> bool:
        with reading(self.path):
            return (self.path / name).is_file()

    def read_json(self, name: str, shape: type[Shape]) -> Shape:
        """A file that is not there reads as an empty object."""
        path = self.path / name
        with reading(path):
            # Python's own parser takes the `Infinity` that some configs hold.
            return msgspec.convert(json.loads(read_text(path)) if self.has(name) else {}, shape)

    def fetch(self, name: str) -> Path:
        """One more file, downloaded with a progress bar if need be."""
        if self.repo is None:
            return self.path / name
        with _asking_hub(self.repo, self.path.name):
            return Path(hf_hub_download(self.repo, name, revision=self.path.name))


def open_folder(source: str, revision: str | None, patterns: list[str]) -> Folder:
    """Of a model on the hub, only the files that match `patterns` are downloaded."""
    with suppress(OSError, RuntimeError):  # a server may name a home that is closed to us, or that is not here
        if (path := Path(source).expanduser()).is_dir():
            return Folder(path)
    if source.lower().endswith(".gguf"):
        raise SetupError(
            f"{source} is a GGUF file, which only llama-server reads. Give the hub id or folder of the model that it "
            "was made from, or start llama-server with it and give `tokenweir serve` only --upstream URL"
        )
    if cached := HUB_CACHE_PATH.search(source):
        source, revision = cached["repo"].replace("--", "/"), revision or cached["commit"]
    if not HUB_ID.fullmatch(source):
        raise SetupError(f"{source} is not a folder on this machine: mount it here, or {NAME_THE_MODEL}")
    with _asking_hub(source, revision):
        return Folder(_download(source, revision, patterns), source)


def commit_in(path: str, repo: str) -> str | None:
    """The commit of this repository that a path in the hub's cache holds, if it is such a path."""
    cached = HUB_CACHE_PATH.search(path)
    if cached and cached["repo"].replace("--", "/") == repo:
        return cached["commit"]
    return None


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    snapshot = partial(snapshot_download, repo, allow_patterns=patterns, tqdm_class=_NoProgressBar)
    try:
        return Path(snapshot(revision=revision))
    except hub_errors.LocalEntryNotFoundError as error:
        if _status(error.__cause__) != 404:
            raise
    # A caching mirror can name a commit that it does not hold. Its files say which one it does.
    held = Path(hf_hub_download(repo, "config.json", revision=revision, tqdm_class=_NoProgressBar)).parent.name
    return Path(snapshot(revision=held))


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


@contextmanager
def reading(path: Path, damage: type[Exception] = ValueError) -> Iterator[None]:
    """Blame a failure on the file. `damage` is what its parser raises."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot read {path} ({error.strerror or error}): check the path and its rights") from error
    except damage as error:
        raise SetupError(f"{path} is damaged ({_first_line(error)}): mend it or download it again") from error


class _NoProgressBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _asking_hub(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets the errors of its transports through
        raise _explain(error, repo, revision) from error


def _explain(error: BaseException, repo: str, revision: str | None) -> SetupError:
    match error:
        case hub_errors.LocalEntryNotFoundError(__cause__=BaseException() as why_not_downloaded):
            return _explain(why_not_downloaded, repo, revision)
        case hub_errors.OfflineModeIsEnabled():
            return SetupError(
                f"HF_HUB_OFFLINE is set, and the hub cache lacks files of {repo} at {revision or 'main'}: "
                "run once without it, point HF_HOME at a filled cache, or give a folder with --model"
            )
        case hub_errors.GatedRepoError():
            return SetupError(f"{repo} is gated: ask for access on its hub page, and set HF_TOKEN to your token")
        case hub_errors.RevisionNotFoundError():
            return SetupError(f"{repo} has no revision {revision}: give a branch, tag or commit with --revision")
        case hub_errors.RemoteEntryNotFoundError():
            return SetupError(f"{repo} has no {Path(error.response.url.path).name}: choose another with --model")
        case _ if _is_refusal(error):
            return SetupError(
                f"{repo} is neither a folder here nor a model that the hub will serve: "
                f"set HF_TOKEN if it is private, or {NAME_THE_MODEL}"
            )
        case OSError(filename=str() as path):
            return SetupError(f"cannot write {path} ({error.strerror}): point HF_HOME at a writable folder")
    return HubUnreachableError(
        f"cannot download {repo} from the hub ({_first_line(error)}): check the network, or give a folder with --model"
    )


def _is_refusal(error: BaseException) -> bool:
    return _status(error) in (400, 401, 403, 404) or isinstance(error, hub_errors.HFValidationError)


def _status(error: BaseException | None) -> int | None:
    if isinstance(error, hub_errors.HfHubHTTPError):
        return error.response.status_code
    return None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
