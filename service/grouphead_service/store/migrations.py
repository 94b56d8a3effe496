"""The database's tables, as the steps that take it from each version to the next."""

import json
import sqlite3
from collections.abc import Callable

_Step = str | Callable[[sqlite3.Connection], None]
"""SQL statements, each ended by a semicolon, or a function for what SQL cannot do."""

_VERSION_1 = (
    """
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        owner TEXT NOT NULL,
        state TEXT NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX jobs_by_state ON jobs (state);
    CREATE INDEX jobs_by_owner ON jobs (owner);
    CREATE TABLE submissions (
        job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        owner TEXT NOT NULL,
        key TEXT,
        fingerprint TEXT NOT NULL,
        working_folder TEXT NOT NULL,
        spec TEXT NOT NULL,
        UNIQUE (owner, key)
    );
    CREATE TABLE inputs (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        path TEXT NOT NULL,
        size INTEGER NOT NULL,
        sha256 TEXT NOT NULL,
        PRIMARY KEY (job, path)
    ) WITHOUT ROWID;
    CREATE INDEX inputs_by_digest ON inputs (sha256);
    CREATE TABLE tokens (
        digest TEXT PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL,
        role TEXT NOT NULL,
        create_time REAL NOT NULL,
        is_revoked INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE worker_tokens (
        digest TEXT PRIMARY KEY,
        job_id TEXT NOT NULL REFERENCES jobs (id),
        attempt INTEGER NOT NULL,
        rank INTEGER NOT NULL
    );
    CREATE INDEX worker_tokens_by_job ON worker_tokens (job_id);
    CREATE TABLE hosts (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    """,
)


def _index_results(database: sqlite3.Connection) -> None:
    """Not with SQLite's JSON functions, since a record may hold NaN."""
    ended = database.execute("SELECT number, record FROM jobs WHERE state != 'running'")
    rows = (
        (number, *result)
        for number, record in ended
        for result in json.loads(record)["progress"]["test"].items()
    )
    database.executemany("INSERT INTO results VALUES (?, ?, ?)", rows)


_VERSION_2 = (
    """
    CREATE TABLE users (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE usage (
        owner TEXT NOT NULL,
        kind TEXT NOT NULL,
        seconds REAL NOT NULL,
        time REAL NOT NULL,
        PRIMARY KEY (owner, kind)
    ) WITHOUT ROWID;
    CREATE TABLE tags (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        tag TEXT NOT NULL,
        PRIMARY KEY (job, tag)
    ) WITHOUT ROWID;
    CREATE TABLE results (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        name TEXT NOT NULL,
        value REAL,
        PRIMARY KEY (job, name)
    ) WITHOUT ROWID;
    CREATE TABLE output_sizes (
        job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        bytes INTEGER NOT NULL
    );
    CREATE TABLE sweeps (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        owner TEXT NOT NULL,
        key TEXT,
        record TEXT NOT NULL,
        UNIQUE (owner, key)
    );
    CREATE TABLE trials (
        job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        sweep_id TEXT NOT NULL REFERENCES sweeps (id)
    );
    CREATE INDEX trials_by_sweep ON trials (sweep_id);
    """,
    _index_results,
)

# Add steps to the last version until it is released, and never edit one that has been.
_VERSIONS: tuple[tuple[_Step, ...], ...] = (_VERSION_1, _VERSION_2)


def migrate(database: sqlite3.Connection) -> None:
    """In one transaction, so that a failure or a kill leaves the version that was there."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(_VERSIONS):
        raise sqlite3.DatabaseError(
            f"it is of version {version}, and this Grouphead reads up to {len(_VERSIONS)}; "
            "upgrade Grouphead"
        )
    if version == len(_VERSIONS):
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        for step in (step for steps in _VERSIONS[version:] for step in steps):
            if isinstance(step, str):
                # `executescript` would commit first.
                for statement in step.split(";"):
                    database.execute(statement)
            else:
                step(database)
        database.execute(f"PRAGMA user_version = {len(_VERSIONS)}")
