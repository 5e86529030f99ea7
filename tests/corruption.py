"""The ways in which the tests corrupt a stored file."""

import os


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def zero_file_range(path):
    """Zero up to 64 KB after the middle, without changing the size or the last bytes."""
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(size * 5 // 8)
        file.write(bytes(min(2**16, size // 4)))


def empty_file(path):
    os.truncate(path, 0)


def delete_file(path):
    path.unlink()


CORRUPTIONS = [truncate_file, zero_file_range, empty_file, delete_file]
