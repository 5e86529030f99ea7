"""`report --to` and `results --csv` do not overwrite the user's files."""

import os
import sqlite3
import stat
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from stored_runs import extract_release_output, write_seed_run
from support import TAVAE_COMMAND

from tavae_dist.cli.main import main
from tavae_dist.errors import InputError
from tavae_dist.report.checksum import append_checksum
from tavae_dist.report.destination import check_paths, write_files

CSV_START = "id,model,".encode("utf-8-sig")
# The output of `report --to report` and `results --csv results.csv` at commit 9d50819, for one
# finished and one stopped run.
LEGACY_ARCHIVE = Path(__file__).with_name("legacy_files.tar.xz")


@pytest.fixture(scope="module")
def release_output(tmp_path_factory):
    return extract_release_output(tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def create_run(tavae, release_output, tmp_path):
    write_seed_run(release_output, tmp_path / "runs", 0)


@pytest.fixture
def legacy_files(tmp_path):
    with tarfile.open(LEGACY_ARCHIVE) as archive:
        archive.extractall(tmp_path / "old", filter="data")
    return list(read_files(tmp_path / "old"))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [(["report", "--to=out"], "out/report.tex"), (["results", "--csv=out/a.csv"], "out/a.csv")],
)
def test_user_file_is_overwritten_only_with_force(arguments, name, tavae, capsys, release_output):
    path, other_path = Path(name), Path("out/figures/notes.txt")
    other_path.parent.mkdir(parents=True)
    for file in (path, other_path):
        file.write_text("mine")
    path.chmod(0o600)
    before = read_files(".")
    assert main(arguments) == 2
    message = capsys.readouterr().err
    assert name in message and "--force" in message
    assert read_files(".") == before

    tavae(*arguments, "--force")
    first_content = path.read_bytes()
    write_seed_run(release_output, Path("runs"), 1)
    tavae(*arguments)
    assert path.read_bytes() not in (b"mine", first_content)
    assert (stat.S_IMODE(path.stat().st_mode), other_path.read_text()) == (0o600, "mine")


def test_any_edit_of_generated_file_is_detected(tavae):
    tavae("report", "--to=out")
    tavae("results", "--csv=out/results.csv")
    write_files({Path(f"out/1.{x}"): append_checksum(b"<%", x) for x in ("svg", "pdf")}, False)
    Path("out").rename("moved")
    files = read_files("moved")
    assert len(files) == 7
    check_paths(files, force=False)
    for path, content in files.items():
        without_last_line = b"".join(content.splitlines(keepends=True)[:-1])
        for edited in (content + b"note\n", content[:1] + content[2:], without_last_line):
            path.write_bytes(edited or b"x")
            with pytest.raises(InputError, match=path.name):
                check_paths([path], force=False)


def test_empty_file_and_csv_without_rows_are_replaced(tavae):
    Path("a.csv").touch()
    tavae("results", "status=failed", "--csv=a.csv")
    assert Path("a.csv").read_bytes().count(b"\n") == 1
    tavae("results", "--csv=a.csv")
    assert b"seed0" in Path("a.csv").read_bytes()


def test_files_of_earlier_release_are_replaced(tavae, legacy_files):
    assert {path.suffix for path in legacy_files} >= {".svg", ".pdf", ".csv", ".md"}
    check_paths(legacy_files, force=False)
    tavae("report", "--to=old/report")
    tavae("results", "--csv=old/results.csv")
    assert b"seed0" in Path("old/results.csv").read_bytes()
    assert all(path.exists() for path in legacy_files)


def test_edited_files_of_earlier_release_are_kept(legacy_files):
    for path in legacy_files:
        content, times = path.read_bytes(), (path.stat().st_mtime,) * 2
        path.write_bytes(b"%PDF mine" if path.suffix == ".pdf" else content + b"note\r\n")
        os.utime(path, times)
        with pytest.raises(InputError, match=path.name):
            check_paths([path], force=False)
        path.write_bytes(content)
        if path.name != "results.csv":
            os.utime(path, (times[0] + 600,) * 2)
            with pytest.raises(InputError, match=path.name):
                check_paths([path], force=False)
        os.utime(path, times)


def test_symlink_is_followed_and_kept(tavae):
    link, target = Path("link.csv"), Path("target.csv")
    link.symlink_to(target)
    for _ in range(2):  # the target is missing, and then generated
        tavae("results", "--csv", link)
        assert target.read_bytes().startswith(CSV_START)
    target.write_text("mine")
    assert "--force" in tavae.run_expecting_error("results", "--csv", link)
    tavae("results", "--csv", link, "--force")
    assert link.is_symlink() and target.read_bytes().startswith(CSV_START)


def test_pipe_and_descriptor_are_written_to(tavae):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        tavae("results", "--metrics=ppl", "--csv=pipe")
        content = reader.read()
    assert content.startswith(CSV_START) and Path("pipe").is_fifo()

    Path("log").write_text("mine")
    with Path("log").open("ab") as file:
        tavae("results", "--metrics=ppl", f"--csv=/dev/fd/{file.fileno()}")
        command = [*TAVAE_COMMAND, "results", "--metrics=ppl", "--csv=/dev/stdout"]
        subprocess.run(command, stdout=file, check=True)
    assert Path("log").read_bytes() == b"mine" + content * 2
    assert "Remove one" in tavae.run_expecting_error("results", "--csv=/dev/stdout", "--json")


@pytest.mark.parametrize("path", ["runs", "file/a.csv", "loop"])
def test_path_that_cannot_be_a_file_is_rejected_even_with_force(path, tavae):
    Path("file").write_text("mine")
    Path("loop").symlink_to("loop")
    assert "Cannot write" in tavae.run_expecting_error("results", "--csv", path, "--force")


def test_database_of_another_program_is_not_modified(tavae):
    with closing(sqlite3.connect("runs/results.sqlite")) as connection:
        connection.execute("CREATE TABLE runs (mine TEXT)")
    before = Path("runs/results.sqlite").read_bytes()
    assert "tavae did not create" in tavae.run_expecting_error("results")
    assert Path("runs/results.sqlite").read_bytes() == before
