"""Lookup of a corpus's files, which are shipped, supplied by the user, or downloaded."""

import hashlib
import http.client
import logging
import urllib.request
from pathlib import Path

from tavae_dist.config.schema import DataConfig, RemoteFile
from tavae_dist.data.readers.listing import list_files
from tavae_dist.data.readers.sources import infer_corpus_name
from tavae_dist.errors import InputError
from tavae_dist.files import write_bytes

log = logging.getLogger(__name__)

SHIPPED_DIRECTORY = Path(__file__).parents[1] / "shipped"
MODIFIED_SUFFIX = "-modified"  # ends the name of a corpus that differs from the published files
_MANUAL_DOWNLOAD_FILES = ("train.txt", "valid.txt", "test.txt")
_DOWNLOAD_TIMEOUT_SECONDS = 30

RemoteFiles = dict[str, RemoteFile]  # by local file name


def describe_missing_files(config: DataConfig, cache_directory: Path) -> str | None:
    """Return instructions for obtaining the corpus's files, or None if none is missing."""
    download = config.download
    if download is None or config.path:
        return None
    download_directory = _get_download_directory(config, cache_directory)
    if download.files is not None:
        if _list_missing_files(download.files, download_directory):
            return f"`tavae prepare data={config.name}` downloads it."
        return None
    if all((download_directory / name).is_file() for name in _MANUAL_DOWNLOAD_FILES):
        return None
    return (
        f"Download it from {download.url}, and save its splits as "
        f"{', '.join(_MANUAL_DOWNLOAD_FILES)} in {download_directory}."
    )


def locate_corpus(config: DataConfig, cache_directory: Path) -> tuple[str, Path]:
    """Return the corpus's name and its file or directory, after downloading any missing file."""
    if config.shipped:
        if config.path:
            raise InputError(
                f"data={config.name} is shipped with the package and does not accept data.path. "
                f"Omit data={config.name} to read {config.path}."
            )
        return str(config.name), SHIPPED_DIRECTORY / str(config.name)
    if download := config.download:
        download_directory = _get_download_directory(config, cache_directory)
        if download.files is None:
            if instructions := describe_missing_files(config, cache_directory):
                raise InputError(f"data={config.name} has no automatic download. {instructions}")
            return str(config.name), config.path or download_directory
        if config.path and not _import_local_copy(config.path, download.files, download_directory):
            # A different name keeps its results from being reported as the published corpus's.
            log.warning("%s differs from the published %s.", config.path, config.name)
            return f"{config.name}{MODIFIED_SUFFIX}", config.path
        for name in _list_missing_files(download.files, download_directory):
            _download_file(config, download.url, download.files[name], download_directory / name)
        return str(config.name), download_directory
    if config.path is None:
        raise InputError("data.path is not set. Set data.path=FILE_OR_DIRECTORY to the corpus.")
    return config.name or infer_corpus_name(config.path), config.path


def _get_download_directory(config: DataConfig, cache_directory: Path) -> Path:
    directory_name = config.download.folder if config.download else None
    return cache_directory / "downloads" / str(directory_name or config.name)


def _has_expected_hash(content: bytes, file: RemoteFile) -> bool:
    if file.git_blob:
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == file.git_blob
    return hashlib.sha256(content).hexdigest() == file.sha256


def _list_missing_files(files: RemoteFiles, download_directory: Path) -> list[str]:
    """Return the names of the `files` that are absent or do not have the expected hash."""
    missing_names = []
    for name, file in files.items():
        path = download_directory / name
        if not (path.is_file() and _has_expected_hash(path.read_bytes(), file)):
            missing_names.append(name)
    return missing_names


def _import_local_copy(local_path: Path, files: RemoteFiles, download_directory: Path) -> bool:
    """Copy `files` from `local_path` to `download_directory`, so later commands need no data.path.

    Files are matched by hash. Return False, and copy nothing, unless all `files` are matched.
    """
    if not local_path.exists():
        names = ", ".join(Path(file.path).name for file in files.values())
        raise InputError(f"data.path: {local_path} must be a directory that contains {names}.")
    contents: dict[str, bytes] = {}
    for path in list_files(local_path) if local_path.is_dir() else [local_path]:
        content = path.read_bytes()
        for name, file in files.items():
            if _has_expected_hash(content, file):
                contents[name] = content
    if contents.keys() != files.keys():
        return False
    for name in _list_missing_files(files, download_directory):
        write_bytes(download_directory / name, contents[name])
    return True


def _download_file(config: DataConfig, base_url: str, file: RemoteFile, target: Path) -> None:
    url = f"{base_url}/{file.path}"
    hint = f"Use a local copy instead: data={config.name} data.path=DIRECTORY"
    log.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
            content = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {url} ({error}). {hint}") from None
    if not _has_expected_hash(content, file):
        raise InputError(f"{url} does not have the expected hash. {hint}")
    write_bytes(target, content)
