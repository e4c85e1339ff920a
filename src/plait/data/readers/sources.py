"""From an entry of `--data` (a file, a folder, a glob or a Hub dataset) to the files that it stands for."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from plait.errors import Notify, PlaitError
from plait.hub.download import Commits

FORMATS = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd")
_FORMATS_IN_WORDS = f"{', '.join(FORMATS)}, perhaps followed by .gz or .zst"
# What `datasets` keeps beside the rows of a saved dataset. A cache holds those rows again, after a `map` or `filter`.
_DATASETS_OWN = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_SET_ASIDE = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_HUB_DATASET = re.compile(
    r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<config>[\w.-]+))?(:(?P<split>[\w.]+))?(#(?P<revision>[\w./-]+))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def format_of(path: Path) -> str:
    """The suffix that says how to read a file, looking past that of its compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def find_files(entry: str, notify: Notify, commits: Commits | None = None) -> list[Path]:
    if not entry:
        raise PlaitError("the name of a data file is empty; check the variable that should hold it")
    path = Path(os.path.expanduser(entry))
    try:
        if path.is_file():
            if format_of(path) not in FORMATS:
                raise PlaitError(f"{entry}: cannot tell its format; a data file's name ends in {_FORMATS_IN_WORDS}")
            return [path]
        if path.is_dir():
            return _data_files(entry, list(_files_under(path)), notify)
        if path.exists():
            raise PlaitError(f"{entry} is a pipe or a device, which a resumed run could not reread; save it to a file")
        if matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
            found = (file for match in matches for file in (_files_under(match) if match.is_dir() else [match]))
            return _data_files(entry, list(dict.fromkeys(found)), notify)
    except OSError as error:
        raise PlaitError(f"cannot read {entry}: {error}") from None
    hub = _HUB_DATASET.fullmatch(entry)
    if hub and not Path(hub["owner"]).exists() and format_of(path) not in FORMATS:
        return _hub_files(entry, hub, notify, {} if commits is None else commits)
    raise PlaitError(f"{entry}: no such data file or folder; check the path (the working folder is {Path.cwd()})")


def files_set_aside(entry: str, files: list[Path]) -> list[Path]:
    """The files whose names mark a test or validation split, if the entry is the folder of a whole dataset."""
    folder = Path(os.path.expanduser(entry))
    if not folder.is_dir():
        return []
    aside = [path for path in files if _SET_ASIDE.search(str(path.relative_to(folder)))]
    return aside if len(aside) < len(files) else []


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:  # A link back up the tree.
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from _files_under(path, (*above, folder.resolve())) if path.is_dir() else [path]


def _is_data(path: Path) -> bool:
    return format_of(path) in FORMATS and not _DATASETS_OWN.fullmatch(path.name)


def _data_files(entry: str, files: list[Path], notify: Notify) -> list[Path]:
    others = [path for path in files if not _is_data(path)]
    if len(others) == len(files):
        raise PlaitError(f"{entry} holds no data file; a data file's name ends in {_FORMATS_IN_WORDS}")
    if others:
        notify(f"{entry}: files left out because they are not data: {len(others)} (first: {others[0]})")
    return [path for path in files if _is_data(path)]


def _hub_files(entry: str, hub: re.Match[str], notify: Notify, commits: Commits) -> list[Path]:
    """`datasets` keeps what it downloads as Arrow files, which are then read like any others."""
    try:
        import datasets
    except ImportError:
        raise PlaitError(
            f"{entry}: no such data file or folder; if it is a Hub dataset, run `pip install datasets` first"
        ) from None
    name, split = hub["name"], hub["split"] or "train"
    key = f"datasets/{name}" + (f"#{hub['revision']}" if hub["revision"] else "")  # A model may have the same name.
    try:
        commit = commits.get(key) or _commit_of(name, hub["revision"])
        dataset = datasets.load_dataset(name, hub["config"], split=split, revision=commit, keep_in_memory=False)
    except Exception as error:  # Its own errors, the Hub client's and the system's.
        cause = " ".join(str(error).split())
        raise PlaitError(f"{entry} is no file or folder, and the Hub did not supply it as a dataset: {cause}") from None
    if dataset.info.builder_name == "csv":
        notify(
            f"warning: {entry} is CSV, in which `datasets` takes NA or None for an empty cell; to keep those, "
            f"run `hf download --repo-type dataset {name}` and give --data its files"
        )
    files = [Path(file["filename"]) for file in dataset.cache_files]
    folder = files[0].parent if files else Path()  # Named for its commit.
    if commit and folder.name != commit:  # Without the Hub, `datasets` gives whichever it cached last.
        parts = (f"*-{split}.arrow", f"*-{split}-*-of-*.arrow")
        if not (files := sorted(file for part in parts for file in folder.parent.glob(f"{commit}/{part}"))):
            raise PlaitError(
                f"{entry}: its commit {commit} is not in the cache, and the Hub did not supply it. "
                "Run the command once where the Hub is in reach, without HF_HUB_OFFLINE."
            )
    if _COMMIT.fullmatch(commit := commit or folder.name):
        commits[key] = commit
    return files


def _commit_of(name: str, revision: str | None) -> str | None:
    if revision is None or _COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import HfApi

    return HfApi().dataset_info(name, revision=revision, timeout=100).sha
