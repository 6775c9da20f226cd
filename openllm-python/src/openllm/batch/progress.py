"""An unfinished batch on disk: a folder beside the output, with a database and the output so far.

The database has a copy of the rows, so the input may change during a run, and each outcome from the moment it is there,
so a slow row holds nothing in memory. A kill cannot tear it. The output so far is written anew from it by every run.
"""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from openllm.batch.job import Outcome, Row
from openllm_core.exceptions import OpenLLMException, ValidationError

FORMAT_VERSION = 1

_DATABASE = "progress.sqlite"
_TABLES = f"""
    BEGIN;
    CREATE TABLE identity (name TEXT PRIMARY KEY, digest TEXT);
    CREATE TABLE rows (number INTEGER PRIMARY KEY, line INTEGER, data TEXT, problem TEXT);
    CREATE TABLE outcomes (number INTEGER PRIMARY KEY, text TEXT, error TEXT, is_cut INTEGER);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class Tally(NamedTuple):
    num_rows: int
    num_done: int
    num_failed: int
    num_cut: int


class Progress:
    def __init__(self, database: sqlite3.Connection, folder: Path, output: Path) -> None:
        self._database = database
        self._folder = folder
        self._output = output
        self.partial_output = folder / output.name
        self._is_resumed = self.tally().num_done > 0
        self._file: TextIO | None = None
        self._num_written = 0

    def take_rows(self, rows: Iterable[Row]) -> None:
        """Those of a resumed batch are only compared with what it began with."""
        digest = hashlib.sha256()
        self._database.execute("BEGIN")
        if not self._is_resumed:
            self._database.execute("DELETE FROM rows")
        for number, row in enumerate(rows):
            values = (number, row.line, json.dumps(row.data), row.problem)
            digest.update(repr(values).encode())
            if not self._is_resumed:
                self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", values)
        self.hold_to({"the input": digest.hexdigest()})
        self._database.execute("COMMIT")

    def hold_to(self, identity: Mapping[str, str]) -> None:
        """Note what the outcomes depend on. Refuse to go on from outcomes that came of something else."""
        for name, value in identity.items():
            digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()
            if not self._is_resumed:
                self._database.execute("REPLACE INTO identity VALUES (?, ?)", (name, digest))
            elif self._one("SELECT digest FROM identity WHERE name = ?", name) != (digest,):
                raise ValidationError(
                    f"{self._folder} holds earlier answers, but {name} has changed since. Change it "
                    "back to go on, name another output, or pass --restart to discard them."
                )

    def tally(self) -> Tally:
        outcomes = self._one("SELECT count(*), count(error), total(is_cut) FROM outcomes")
        return Tally(*map(int, (*self._one("SELECT count(*) FROM rows"), *outcomes)))

    def problem_of_all(self) -> str | None:
        """The first row's, if every row has one."""
        if self._one("SELECT 1 FROM rows WHERE problem IS NULL LIMIT 1"):
            return None
        return next(iter(self._one("SELECT problem FROM rows WHERE number = 0")), None)

    def first_failure(self) -> str | None:
        """Its error, with its line in the input."""
        query = """SELECT coalesce(problem, 'Line ' || line || ': ' || error) FROM outcomes JOIN rows USING (number)
                   WHERE error IS NOT NULL ORDER BY number"""
        return next(iter(self._one(query)), None)

    def pending(self) -> Iterator[tuple[int, Row]]:
        """The rows with no outcome, and their numbers."""
        query = """SELECT number, line, data, problem FROM rows LEFT JOIN outcomes USING (number)
                   WHERE number > ? AND text IS NULL ORDER BY number LIMIT 1"""
        number = -1
        while found := self._one(query, number):
            number, line, data, problem = found
            yield number, Row(line, json.loads(data), problem, len(data))

    @contextlib.contextmanager
    def writing(self, opening: str) -> Iterator[None]:
        """Within, outcomes may be recorded. If it ends well, all are there, and the output takes its place."""
        with self.partial_output.open("w", encoding="utf-8", errors="replace", newline="") as self._file:
            self._file.write(opening)
            self._write_what_is_next()
            yield
            os.fsync(self._file.fileno())
        _refuse_to_overwrite(self._output)
        self.partial_output.rename(self._output)
        self._database.execute("DELETE FROM outcomes")

    def record(self, number: int, outcome: Outcome) -> None:
        values = (number, outcome.text, outcome.error, outcome.is_cut)
        self._database.execute("INSERT INTO outcomes VALUES (?, ?, ?, ?)", values)
        if number == self._num_written:
            self._write_what_is_next()

    def _write_what_is_next(self) -> None:
        assert self._file
        while found := self._one("SELECT text FROM outcomes WHERE number = ?", self._num_written):
            self._file.write(found[0])
            self._num_written += 1
        self._file.flush()

    def _one(self, query: str, *values: object) -> tuple[Any, ...]:
        with contextlib.closing(self._database.execute(query, values)) as cursor:
            return cursor.fetchone() or ()


@contextlib.contextmanager
def open_progress(output: Path, *, restart: bool = False) -> Iterator[Progress]:
    """The folder outlasts this only if it holds outcomes that are not yet in the output."""
    _refuse_to_overwrite(output)
    folder = output.with_name(f"{output.name}.unfinished")
    file = folder / _DATABASE
    if os.path.lexists(folder) and not file.is_file() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValidationError(f"{folder} is in the way, and is no unfinished batch: move it, or name another output.")
    folder.mkdir(exist_ok=True)
    is_spent = False
    try:
        with contextlib.closing(_connect(file)) as database:
            if restart:
                database.execute("DELETE FROM outcomes")
            progress = Progress(database, folder, output)
            try:
                yield progress
            finally:
                is_spent = not progress.tally().num_done
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise OpenLLMException(f"Another `openllm batch` is writing {output}: wait for it, or stop it.") from None
        cure = "Check the disk's free space and run this again or, if the file is damaged, delete its folder"
        raise OpenLLMException(f"Cannot use {file}: {error}. {cure}.") from error
    finally:
        if is_spent:
            (folder / output.name).unlink(missing_ok=True)
            file.unlink()
            with contextlib.suppress(OSError):  # Whatever else lies there is the user's.
                folder.rmdir()


def _connect(file: Path) -> sqlite3.Connection:
    database = sqlite3.connect(file, timeout=0, isolation_level=None)
    try:
        # The lock is held until the end, and keeps a second run out. A commit does not wait for the disk: a power cut
        # may then cost the last few outcomes, but leaves the rest sound.
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        is_new = not version and not database.execute("SELECT * FROM sqlite_master").fetchall()
        if version != FORMAT_VERSION and not is_new:
            raise ValidationError(
                f"{file} has format {version}, and this OpenLLM reads {FORMAT_VERSION}: finish the batch with the "
                "OpenLLM that began it, or name another output."
            )
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + (_TABLES if is_new else ""))
    except BaseException:
        database.close()
        raise
    return database


def _refuse_to_overwrite(output: Path) -> None:
    if os.path.lexists(output):
        raise ValidationError(f"{output} exists, and is never overwritten: move it away, or name another output.")
