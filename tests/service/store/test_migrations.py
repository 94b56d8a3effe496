"""On the state folder that the release wrote."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from grouphead.errors import InputError
from grouphead_service.store import migrations
from grouphead_service.store.database import Store
from tests.released.surface import key_paths
from tests.released.test_stored_files import HERE, PRINTED, RECORD
from tests.service.staging import Host


def contents(path: Path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0], [*database.iterdump()]


def test_a_released_folder_keeps_every_row_and_its_jobs_take_part_in_what_is_new(staging):
    path = shutil.copytree(RECORD / "state", staging.folder) / "store.db"
    version, before = contents(path)
    Store(path).close()
    migrated, after = contents(path)
    assert (version, migrated) == (1, 2)
    assert {*before} < {*after}
    server, finished, queued = staging.start(), PRINTED["finished"], PRINTED["queued"]
    loss = finished["test"]["loss"]
    assert [job.id for job in server.client.jobs(where=f"loss<={loss}")] == [finished["id"]]
    assert [*server.client.jobs(where=f"loss<{loss}")] == []
    files = [each for name in ("jobs", "inputs") for each in (RECORD / "state" / name).rglob("*")]
    for _ in "measured", "stored":
        assert server.client.users()[0].disk == sum(f.stat().st_size for f in files if f.is_file())
    assert server.client.set_priority(queued["id"], 4).priority == 4
    assert Host(server).claim(queued["id"]).inputs


def test_a_job_that_uses_nothing_new_has_no_key_that_a_released_worker_lacks(staging):
    """Such a worker refuses a key that it does not know, even at its default."""
    path = shutil.copytree(RECORD / "state", staging.folder) / "store.db"

    def keys():
        with closing(sqlite3.connect(path)) as database:
            specs = [json.loads(row[0]) for row in database.execute("SELECT spec FROM submissions")]
        return {key for spec in specs for key in key_paths(spec) if "origin" not in key}

    released, client = keys(), staging.start().client
    client.resume(PRINTED["finished"]["id"], max_iter=6)
    client.submit(HERE / "job/job.yaml")
    assert keys() == released


def test_a_migration_that_fails_at_its_last_step_leaves_the_released_store(tmp_path, monkeypatch):
    path = Path(shutil.copy(RECORD / "state/store.db", tmp_path))
    before = contents(path)
    *earlier, last = migrations._VERSIONS
    monkeypatch.setattr(migrations, "_VERSIONS", (*earlier, (*last, "DROP TABLE missing;")))
    with pytest.raises(InputError, match="no such table: missing"):
        Store(path)
    assert contents(path) == before
    monkeypatch.undo()
    Store(path).close()
    assert contents(path)[0] == 2
