"""Finds the GGUF file that a model's name stands for, in a folder or on the hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, is_offline_mode
from transformers.utils.hub import cached_file

from kvboost.errors import ModelError, explained
from kvboost.model.loaders.checkpoint import hub_options
from kvboost.model.loaders.gguf_header import PART, part_names
from kvboost.options import Options

TAGGED = re.compile(r"(..+):([\w.-]+)")  # one letter before the colon would be a Windows drive
TYPE = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]+)*\b")
# Vision projectors and speculative heads lie beside a model, and have its types in their names.
COMPANION = re.compile(r"mmproj|mtp-|eagle3-|dflash-|dspark-|imatrix\.gguf", re.IGNORECASE)
HUB_TIMEOUT = 10  # seconds


def gguf_path(name: str | os.PathLike[str], options: Options) -> Path | None:
    """Return the local path of the GGUF file that is named, or None for any other checkpoint.

    A name is a file, or a repository or folder with `gguf_file` or with a type, as in
    "owner/repo:Q4_K_M". All the parts of a split model are downloaded.
    """
    name = os.fspath(name)
    exists = os.path.exists(name)  # noqa: PTH110, as `Path.exists` raises on a long name
    if not exists and (tagged := TAGGED.fullmatch(name)):
        place, tag = tagged.groups()
        if options.gguf_file:
            raise ModelError(f"give either the type in {name} or gguf_file, not both")
        file = _file_of_type(place, tag, options)  # with its subfolder
        return _fetch(place, file, replace(options, subfolder=None))
    if options.gguf_file:
        return _fetch(name, options.gguf_file, options)
    if not exists and name.lower().endswith(".gguf"):
        raise ModelError(f"there is no file {name}; name one on the hub like owner/repo:Q4_K_M")
    return Path(name) if exists and Path(name).is_file() else None


@contextmanager
def suggesting_gguf(name: str | os.PathLike[str], options: Options) -> Iterator[None]:
    """If loading fails because a repository or folder has only GGUF files, say how to name one."""
    try:
        yield
    except ModelError as error:
        try:
            files = _files_of(name := os.fspath(name), options)[0]
        except ModelError:
            raise error from error.__cause__
        models = _models_in(files)
        if not models or any(file.endswith((".safetensors", ".bin")) for file in files):
            raise
        tags = _tags_of(models)
        example = f"{name}:{'Q4_K_M' if 'Q4_K_M' in tags else tags[0]}"
        raise ModelError(
            f"{name} has only GGUF files; name one, as in {example}. It has {', '.join(tags)}"
        ) from None


def _fetch(place: str, file: str, options: Options) -> Path:
    """Return the local path of a file, with the other parts of its model beside it."""
    if Path(place).is_dir() and (path := Path(place, options.subfolder or "", file)).is_file():
        return path
    paths = []
    for part in part_names(file):
        with explained(f"{place} does not give {part}"):
            paths.append(Path(str(cached_file(place, part, **hub_options(options)))))
    return paths[0]


def _file_of_type(place: str, tag: str, options: Options) -> str:
    files, is_whole = _files_of(place, options)
    files = [x for x in files if PurePosixPath(x).is_relative_to(options.subfolder or "")]
    where = "" if is_whole else " in the cache, and the hub is offline or did not answer"
    if not (models := _models_in(files)):
        raise ModelError(f"{place} has no GGUF model{where}")
    wanted = tag.upper()
    in_name = re.compile(rf"(?:^|[-./]){re.escape(wanted)}(?:$|[-./])")  # such as "i1-Q4_K_M"
    found = (
        [x for x in models if _type_of(x) == wanted]
        or [x for x in models if _type_of(x) == f"UD-{wanted}"]
        or [x for x in models if in_name.search(x.upper())]
    )
    if not found:
        tags = ", ".join(_tags_of(models))
        raise ModelError(f"{place} has no GGUF file of type {tag}; it has {tags}{where}")
    if len(found) > 1:
        names = ", ".join(models[x] for x in found)
        raise ModelError(f"{place} has several {tag} files; name one with gguf_file: {names}")
    return models[found[0]]


def _models_in(files: list[str]) -> dict[str, str]:
    """Return one file of each GGUF model, by the model's name without a part number.

    A model that is there both whole and split is taken whole.
    """
    models: dict[str, str] = {}
    for file in sorted(files, key=lambda file: (bool(PART.search(file)), file)):
        if file.lower().endswith(".gguf") and not COMPANION.search(PurePosixPath(file).name):
            models.setdefault(PART.sub("", file), file)
    return models


def _type_of(file: str) -> str | None:
    """Return the last type in a file's path, which is its folder's if its own name has none."""
    return next(reversed(TYPE.findall(file.upper())), None)


def _tags_of(models: dict[str, str]) -> list[str]:
    return sorted({_type_of(x) or PurePosixPath(x).stem for x in models})


def _files_of(place: str, options: Options) -> tuple[list[str], bool]:
    """List a folder or a repository, and say whether that is all of it or only what is cached."""
    if os.path.isdir(place):  # noqa: PTH112, as `Path.is_dir` raises on a long name
        return _files_under(Path(place)), True
    hub = hub_options(options)
    with explained(f"{place} is neither a folder nor a repository that the hub gives"):
        cached = _cached_files(
            place, hub["revision"], Path(options.cache_dir or constants.HF_HUB_CACHE)
        )
        if options.local_files_only or is_offline_mode():
            if not cached:
                raise OSError("the hub is offline, and the cache has nothing of it")
            return cached, False
        try:
            info = HfApi().model_info(
                place, revision=hub["revision"], token=hub["token"], timeout=HUB_TIMEOUT
            )
        except Exception:
            if not cached:
                raise
            return cached, False
        return [each.rfilename for each in info.siblings or ()], True


def _cached_files(repository: str, revision: str, cache: Path) -> list[str]:
    folder = cache / "--".join(["models", *repository.split("/")])
    reference = folder / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return _files_under(folder / "snapshots" / commit)


def _files_under(folder: Path) -> list[str]:
    """List a folder down to the subfolders of its subfolders, since it may be anything."""
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]  # noqa: PTH113
