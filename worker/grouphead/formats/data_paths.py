"""Finds the files that a job names, and gives their absolute paths."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from grouphead.errors import InputError
from grouphead.formats.image_lists import listed_classes
from grouphead.formats.net_files import SearchPath
from grouphead.spec.base import Origin
from grouphead.spec.data import (
    DataSpec,
    IdxSource,
    ImageFolderSource,
    ImageListSource,
    ImageSource,
    PythonSource,
    SourceSpec,
    Split,
    TarSource,
    TextSource,
    Transform,
    resized_like,
)
from grouphead.spec.file_sets import matching_paths
from grouphead.spec.files import (
    absolute_path,
    expand_path,
    folder_entries,
    require_file,
    require_folder,
)
from grouphead.spec.overrides import OVERRIDE_FLAG

_SET_FOLDER = f"name its folder with {OVERRIDE_FLAG} data.folder=DIR"


def resolve_data(data: DataSpec, origin: Origin, search: SearchPath) -> DataSpec:
    folder = search.folder
    if data.folder is not None:
        folder = _data_folder(data.folder, origin.at("folder"), search.folder)
    try:
        train = data.train and _resolve_source(data.train, origin.at("train"), folder, search)
        if isinstance(test := data.test, Split):
            own = test.transform and _with_mean_found(test.transform, origin.at("test"), folder)
            test = test.model_copy(update={"transform": own})
        elif test:
            test = _resolve_source(test, origin.at("test"), folder, search)
    except InputError as error:
        if data.folder is not None:
            error.args = (f"{error} (if the data is elsewhere, {_SET_FOLDER})",)
        raise
    train = train and _with_classes(train, origin.at("train"))
    if train and test and not isinstance(test, Split):
        test = resized_like(_with_classes_of(train, test, origin.at("test")), train)
    return DataSpec(train=train, test=test)


def input_file(written: str, origin: Origin, folder: Path, *, is_needed: bool = True) -> str:
    path = input_path(written, origin, folder)
    if is_needed:
        require_file(path, origin.locate())
    return absolute_path(path)


def is_from_shell(written: str, origin: Origin, folder: Path) -> bool:
    """Whether a path was typed after --set, and is there only as seen from the current folder."""
    return (
        _is_override(origin)
        and not os.path.lexists(expand_path(written, folder))
        and os.path.lexists(written)
    )


def _data_folder(written: str, origin: Origin, start: Path) -> Path:
    written = origin.spelling or written
    starts = [Path(), start] if _is_override(origin) else [start]
    folders = [expand_path(written, each) for each in starts]
    if found := next(filter(os.path.isdir, folders), None):
        return found
    cause = "is a file" if os.path.lexists(folders[0]) else "does not exist"
    raise InputError(
        f'the data folder "{folders[0]}" {cause}; put the data in a folder of that name, or '
        + _SET_FOLDER,
        origin.locate(),
    )


def _resolve_source(
    source: SourceSpec, origin: Origin, folder: Path, search: SearchPath
) -> SourceSpec:
    found: dict[str, Any] = {}
    for key in (*source.file_keys, *source.folder_keys):
        written, where = getattr(source, key), origin.at(key)
        if key == "path" and isinstance(source, TarSource | TextSource):
            found[key] = tuple(file_set(w, where.at(i), folder) for i, w in enumerate(written))
        elif isinstance(written, tuple):
            found[key] = tuple(input_file(w, where.at(i), folder) for i, w in enumerate(written))
        elif written is not None:
            path = input_path(written, where, folder)
            path = zipped_or_not(path) if isinstance(source, IdxSource) else path
            is_file = key in source.file_keys or (source.format == "lmdb" and os.path.isfile(path))  # noqa: PTH113
            (require_file if is_file else require_folder)(path, where.locate())
            found[key] = absolute_path(path)
    found["transform"] = _with_mean_found(source.transform, origin, folder)
    if isinstance(source, PythonSource):
        found["python_path"] = search.python_path(source.python_path)
    return source.model_copy(update=found)


def file_set(written: str, origin: Origin, folder: Path, *, is_needed: bool = True) -> str:
    """A pattern stays one, since its files may be too many for a job to list."""
    if "://" in written or written.startswith("pipe:"):
        raise InputError(f'"{written}" is not a path; download the files first', origin.locate())
    paths = [input_path(written, origin, folder), *[expand_path(written)] * _is_override(origin)]
    for path in paths:
        try:
            matching_paths(path, origin.locate())
        except InputError:
            if is_needed and path is paths[-1]:
                raise
        else:
            return absolute_path(path)
    return absolute_path(paths[0])


def _with_mean_found(transform: Transform, origin: Origin, folder: Path) -> Transform:
    if (written := transform.mean_file) is None:
        return transform
    mean_file = input_file(written, origin.at("transform", "mean_file"), folder)
    return transform.model_copy(update={"mean_file": mean_file})


def _with_classes(source: SourceSpec, origin: Origin) -> SourceSpec:
    if not isinstance(source, ImageSource) or source.classes:
        return source
    return source.model_copy(update={"classes": _own_classes(source, origin)})


def _own_classes(source: ImageSource, origin: Origin) -> tuple[str, ...]:
    if isinstance(source, ImageFolderSource):
        folders, _ = folder_entries(Path(source.path), origin.locate("path"))
        return tuple(folder.name for folder in folders)
    # A fault in the files is for whoever opens the data. A trained model has no need of it.
    with suppress(InputError):
        if isinstance(source, ImageListSource):
            return listed_classes(source, None)
        if isinstance(source, TarSource):
            from grouphead.formats.tar_index import names_in_shards

            return names_in_shards(source, origin)
    return ()


def _with_classes_of(train: SourceSpec, test: SourceSpec, origin: Origin) -> SourceSpec:
    """The labels are the training data's, since test data may lack some of the classes."""
    if not isinstance(test, ImageSource) or test.classes:
        return test
    classes = train.classes if isinstance(train, ImageSource) else ()
    may_be_numbered = isinstance(test, ImageListSource | TarSource)
    if may_be_numbered and not (classes and type(train) is type(test)):
        # Numbers stay numbers, even where the training folders are called 1, 2 and 10.
        if not (names := _own_classes(test, origin)):
            return test
        if not classes:
            raise InputError(
                f'the test data has names for labels, such as "{names[0]}", but the training data '
                'has numbers; list the names in "classes", in the order of those numbers',
                origin.locate("path"),
            )
    return test.model_copy(update={"classes": classes})


def zipped_or_not(path: Path) -> Path:
    """Some browsers unzip what they download, and some mirrors serve the files unzipped."""
    other = Path(str(path).removesuffix(".gz") if path.suffix == ".gz" else f"{path}.gz")
    return other if not os.path.lexists(path) and os.path.lexists(other) else path


def input_path(written: str, origin: Origin, folder: Path) -> Path:
    written = origin.spelling or written
    return expand_path(written, Path() if is_from_shell(written, origin, folder) else folder)


def _is_override(origin: Origin) -> bool:
    return (origin.file or "").startswith(OVERRIDE_FLAG)
