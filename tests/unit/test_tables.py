import sqlite3
from contextlib import closing

import pytest

from rreplay.backlog.tables import open_database

SCHEMA = "CREATE TABLE kept (value)"


def test_a_creation_that_broke_off_starts_again(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        open_database(tmp_path / "db", 1, f"{SCHEMA}; CREATE nonsense")
    with closing(open_database(tmp_path / "db", 1, SCHEMA)) as database:
        assert database.execute("SELECT * FROM kept").fetchall() == []
        assert database.execute("PRAGMA auto_vacuum").fetchone() == (1,)


def test_a_locked_file_is_not_taken_for_a_damaged_one(tmp_path, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path: connect(path, timeout=0))
    with closing(open_database(tmp_path / "db", 1, SCHEMA)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            open_database(tmp_path / "db", 1, SCHEMA)
