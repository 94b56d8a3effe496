"""The coordinator's state in SQLite. All queries are here."""

import asyncio
import json
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from grouphead.errors import InputError
from grouphead_service.disk import sync_path
from grouphead_service.errors import BusyError
from grouphead_service.status import Condition, Role, State, TokenStatus, UserLimits
from grouphead_service.store.migrations import migrate
from grouphead_service.store.records import AttemptId, HostRecord, Job, Submission, Sweep, Usage
from grouphead_service.transfer import File

_Record = TypeVar("_Record", Job, Sweep, HostRecord, UserLimits)

_schema: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class Store:
    """Each method is one transaction, which outlasts the process. `sync` makes it outlast the host.

    With no path, the state lasts as long as the store.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._syncer = ThreadPoolExecutor(1, "store")
        self._last_sync: Future[None] | None = None
        self._database = sqlite3.connect(path or ":memory:")
        self._database.create_function("name_in", 1, _name_in, deterministic=True)
        try:
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
            )
            migrate(self._database)
        except sqlite3.DatabaseError as error:
            self.close()
            raise InputError(f'cannot open the store "{path}": {error}') from None

    def close(self) -> None:
        self._syncer.shutdown()
        self._database.close()

    async def sync(self) -> None:
        """Does what `synchronous = FULL` would at each commit, but off the loop and for many."""
        if self._path is None:
            return
        if self._last_sync is None or self._last_sync.running() or self._last_sync.done():
            # Closing a file drops the process's locks on it, but SQLite holds none on its log.
            self._last_sync = self._syncer.submit(sync_path, Path(f"{self._path}-wal"))
        await asyncio.shield(asyncio.wrap_future(self._last_sync))

    def add_job(self, job: Job, submission: Submission) -> None:
        with self._transaction() as database:
            _insert_job(database, job, submission)

    def add_sweep(self, sweep: Sweep, trials: Sequence[tuple[Job, Submission]]) -> None:
        with self._transaction() as database:
            row = sweep.id, sweep.owner, sweep.key, _encode(sweep)
            database.execute("INSERT INTO sweeps VALUES (NULL, ?, ?, ?, ?)", row)
            for job, submission in trials:
                _insert_job(database, job, submission)
                database.execute("INSERT INTO trials VALUES (?, ?)", (job.number, sweep.id))

    def save_job(self, job: Job, spec: str | None = None, usage: Usage | None = None) -> None:
        """Also revokes the tokens of the job's workers, if their attempt is over."""
        with self._transaction() as database:
            database.execute(
                "UPDATE jobs SET state = ?, record = ? WHERE number = ?",
                (job.state, _encode(job), job.number),
            )
            if spec is not None:
                database.execute(
                    "UPDATE submissions SET spec = ? WHERE job = ?", (spec, job.number)
                )
            if job.phase is None:
                database.execute("DELETE FROM worker_tokens WHERE job_id = ?", (job.id,))
                database.execute("DELETE FROM results WHERE job = ?", (job.number,))
                results = ((job.number, *each) for each in job.progress.test.items())
                database.executemany("INSERT INTO results VALUES (?, ?, ?)", results)
            else:
                database.execute("DELETE FROM output_sizes WHERE job = ?", (job.number,))
            if usage is not None:
                database.execute("REPLACE INTO usage VALUES (?, ?, ?, ?)", astuple(usage))

    def delete_job(self, job: Job) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM jobs WHERE number = ?", (job.number,))

    def last_number(self) -> int:
        return int(self._row("SELECT coalesce(max(number), 0) FROM jobs")[0])

    def job(self, job_id: str) -> Job | None:
        row = self._row("SELECT record FROM jobs WHERE id = ?", job_id)
        return _decode(Job, row[0]) if row else None

    def ids_beginning(self, start: str, limit: int) -> list[str]:
        query = "SELECT id FROM jobs WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
        return [each for (each,) in self._database.execute(query, (start, f"{start}~", limit))]

    def ids(
        self,
        states: Collection[State],
        owner: str,
        before: int,
        limit: int,
        tags: Collection[str] = (),
        where: Collection[Condition] = (),
        running_matches: Collection[int] = (),
        words: Collection[str] = (),
    ) -> list[str]:
        """Of jobs numbered below `before`, newest first. No states, or no owner, means any.

        Running jobs' results are not stored, so the caller numbers those that meet `where`.
        Each of `words` must be a tag, or a part of the name.
        """
        conditions, values = ["number < ?"], list[object]([before])
        if states:
            conditions.append(f"state IN ({', '.join('?' * len(states))})")
            values += states
        if owner:
            conditions.append("owner = ?")
            values.append(owner)
        for tag in tags:
            conditions.append("EXISTS (SELECT 1 FROM tags WHERE job = number AND tag = ?)")
            values.append(tag)
        for word in words:
            conditions.append(
                "(instr(name_in(record), ?) "
                "OR EXISTS (SELECT 1 FROM tags WHERE job = number AND tag = ?))"
            )
            values += word.casefold(), word
        for each in where:
            conditions.append(
                "(EXISTS (SELECT 1 FROM results WHERE job = number AND name = ? AND value "
                f"{each.comparison} ?) OR number IN ({', '.join(map(str, running_matches))}))"
            )
            values += each.name, each.bound
        query = f"SELECT id FROM jobs WHERE {' AND '.join(conditions)} ORDER BY number DESC LIMIT ?"
        return [each for (each,) in self._database.execute(query, (*values, limit))]

    def live_jobs(self) -> list[Job]:
        """The queued and running jobs, oldest first."""
        query = "SELECT record FROM jobs WHERE state IN ('queued', 'running') ORDER BY number"
        return [_decode(Job, record) for (record,) in self._database.execute(query)]

    def count_jobs(self) -> Counter[State]:
        rows = self._database.execute("SELECT state, count(*) FROM jobs GROUP BY state")
        return Counter({State(state): count for state, count in rows})

    def job_with_key(self, owner: str, key: str) -> tuple[str, str] | None:
        """Its id, and the fingerprint of its request."""
        query = (
            "SELECT id, fingerprint FROM submissions JOIN jobs ON job = number "
            "WHERE submissions.owner = ? AND key = ?"
        )
        return (row[0], row[1]) if (row := self._row(query, owner, key)) else None

    def spec(self, job: Job) -> tuple[str, str]:
        """With the folder in which it was submitted."""
        row = self._row("SELECT spec, working_folder FROM submissions WHERE job = ?", job.number)
        return row[0], row[1]

    def inputs(self, job: Job) -> list[File]:
        query = "SELECT path, size, sha256 FROM inputs WHERE job = ?"
        return [File(*row) for row in self._database.execute(query, (job.number,))]

    def input_digest(self, job: Job, path: str) -> str | None:
        row = self._row("SELECT sha256 FROM inputs WHERE job = ? AND path = ?", job.number, path)
        return row[0] if row else None

    def needs_input(self, owner: str, sha256: str) -> bool:
        query = (
            "SELECT 1 FROM inputs CROSS JOIN jobs ON job = number WHERE sha256 = ? AND owner = ?"
        )
        return self._row(query, sha256, owner) is not None

    def input_sizes(self, owner: str) -> dict[str, int]:
        """Of the uploads that a user's jobs name, by digest."""
        query = "SELECT DISTINCT sha256, size FROM jobs JOIN inputs ON job = number WHERE owner = ?"
        return dict(self._database.execute(query, (owner,)))

    def output_sizes(self, owner: str) -> tuple[int, list[str]]:
        """The bytes of a user's measured output folders, and the ids of the other jobs."""
        jobs = "FROM jobs LEFT JOIN output_sizes ON job = number WHERE owner = ?"
        others = self._database.execute(f"SELECT id {jobs} AND bytes IS NULL", (owner,))
        return int(self._row(f"SELECT total(bytes) {jobs}", owner)[0]), [id_ for (id_,) in others]

    def save_output_sizes(self, sizes: Mapping[str, int]) -> None:
        """By job's id. A size is forgotten when its job runs again."""
        query = "REPLACE INTO output_sizes SELECT number, ? FROM jobs WHERE id = ?"
        with self._transaction() as database:
            database.executemany(query, zip(sizes.values(), sizes, strict=True))

    def save_sweep(self, sweep: Sweep) -> None:
        with self._transaction() as database:
            query = "UPDATE sweeps SET record = ? WHERE id = ?"
            database.execute(query, (_encode(sweep), sweep.id))

    def delete_sweep(self, sweep: Sweep) -> None:
        """It must have no trials left."""
        with self._transaction() as database:
            database.execute("DELETE FROM sweeps WHERE id = ?", (sweep.id,))

    def sweeps(self, owner: str, before: int, limit: int) -> list[tuple[int, Sweep]]:
        """With their numbers, which are below `before`, newest first. No owner means any."""
        query = "SELECT number, record FROM sweeps WHERE number < ? AND ? IN (owner, '')"
        values = before, owner, limit
        rows = self._database.execute(f"{query} ORDER BY number DESC LIMIT ?", values)
        return [(number, _decode(Sweep, record)) for number, record in rows]

    def sweeps_beginning(self, start: str, limit: int) -> list[Sweep]:
        return self._sweeps("id >= ? AND id < ? ORDER BY id LIMIT ?", start, f"{start}~", limit)

    def sweep_with_key(self, owner: str, key: str) -> Sweep | None:
        return next(iter(self._sweeps("owner = ? AND key = ?", owner, key)), None)

    def unsettled_sweeps(self) -> list[Sweep]:
        """Those in which a trial has not ended, or none has succeeded."""
        return self._sweeps(
            "id IN (SELECT sweep_id FROM trials JOIN jobs ON job = number GROUP BY sweep_id "
            "HAVING max(state IN ('queued', 'running')) OR NOT max(state = 'succeeded'))"
        )

    def trials(self, sweep: Sweep) -> list[str]:
        """Their ids, oldest first."""
        query = "SELECT id FROM trials JOIN jobs ON job = number WHERE sweep_id = ? ORDER BY job"
        return [each for (each,) in self._database.execute(query, (sweep.id,))]

    def owners(self) -> list[str]:
        return [owner for (owner,) in self._database.execute("SELECT DISTINCT owner FROM jobs")]

    def usage(self) -> list[Usage]:
        return [Usage(*row) for row in self._database.execute("SELECT * FROM usage")]

    def save_user(self, name: str, limits: UserLimits) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO users VALUES (?, ?)", (name, _encode(limits)))

    def users(self) -> dict[str, UserLimits]:
        rows = self._database.execute("SELECT name, record FROM users")
        return {name: _decode(UserLimits, record) for name, record in rows}

    def add_token(self, digest: str, token: TokenStatus) -> None:
        """One that is known stays as it is, so a revoked token never comes back."""
        with self._transaction() as database:
            database.execute(
                "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, 0) ON CONFLICT (digest) DO NOTHING",
                (digest, token.id, token.name, token.role, token.create_time),
            )

    def revoke_tokens(self, ids: Sequence[str]) -> None:
        with self._transaction() as database:
            database.executemany("UPDATE tokens SET is_revoked = 1 WHERE id = ?", zip(ids))

    def tokens(self) -> dict[str, TokenStatus]:
        """Those that are valid, by digest and oldest first."""
        query = "SELECT digest, id, name, role, create_time FROM tokens WHERE NOT is_revoked"
        rows = self._database.execute(f"{query} ORDER BY rowid")
        return {row[0]: TokenStatus(row[1], row[2], Role(row[3]), row[4]) for row in rows}

    def add_worker_token(self, digest: str, attempt: AttemptId, rank: int) -> None:
        with self._transaction() as database:
            database.execute(
                "INSERT INTO worker_tokens VALUES (?, ?, ?, ?)",
                (digest, attempt.job_id, attempt.number, rank),
            )

    def worker(self, digest: str) -> tuple[AttemptId, int] | None:
        row = self._row("SELECT job_id, attempt, rank FROM worker_tokens WHERE digest = ?", digest)
        return (AttemptId(row[0], row[1]), row[2]) if row else None

    def save_host(self, host: HostRecord) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO hosts VALUES (?, ?)", (host.name, _encode(host)))

    def delete_host(self, name: str) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM hosts WHERE name = ?", (name,))

    def hosts(self) -> list[HostRecord]:
        rows = self._database.execute("SELECT record FROM hosts ORDER BY name")
        return [_decode(HostRecord, record) for (record,) in rows]

    def _sweeps(self, condition: str, *values: object) -> list[Sweep]:
        rows = self._database.execute(f"SELECT record FROM sweeps WHERE {condition}", values)
        return [_decode(Sweep, record) for (record,) in rows]

    def _row(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database as database:
                yield database
        except sqlite3.OperationalError as error:
            raise BusyError(
                f"the coordinator cannot write to its store ({error}); make room on its disk"
            ) from None


def _insert_job(database: sqlite3.Connection, job: Job, submission: Submission) -> None:
    database.execute(
        "INSERT INTO jobs VALUES (?, ?, ?, ?, ?)",
        (job.number, job.id, job.owner, job.state, _encode(job)),
    )
    request = submission.key, submission.fingerprint, submission.working_folder
    database.execute(
        "INSERT INTO submissions VALUES (?, ?, ?, ?, ?, ?)",
        (job.number, job.owner, *request, submission.spec),
    )
    database.executemany(
        "INSERT INTO inputs VALUES (?, ?, ?, ?)",
        ((job.number, file.path, file.size, file.sha256) for file in submission.inputs),
    )
    tags = ((job.number, tag) for tag in set(job.tags))
    database.executemany("INSERT INTO tags VALUES (?, ?)", tags)
    database.execute("INSERT INTO output_sizes VALUES (?, 0)", (job.number,))


def _encode(record: Job | Sweep | HostRecord | UserLimits) -> str:
    """It needs no schema, so `run` builds none as it starts. A loss of NaN is kept."""
    reported_again = {"progress": {"data_summary"}}
    return to_json(record, inf_nan_mode="constants", exclude=reported_again).decode()


def _decode(kind: type[_Record], text: str) -> _Record:
    record: _Record = _schema(kind).validate_json(text)
    return record


def _name_in(record: str) -> str:
    """A job's own is the first in its record. SQLite's JSON functions would refuse a NaN there."""
    match = re.search(r'"name": ?("(?:[^"\\]|\\.)*")', record)
    return str(json.loads(match[1])).casefold() if match else ""
