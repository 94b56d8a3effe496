"""The folder in which an attempt runs on this host, and its filling."""

import asyncio
import os
import pwd
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from grouphead.errors import InputError
from grouphead.host.pmi import MpiWorld
from grouphead_api.v1 import cluster_pb2
from grouphead_service import transfer
from grouphead_service.agent import keeper
from grouphead_service.agent.attempt_client import AttemptClient
from grouphead_service.transfer import File

_PREFIX = "attempt-"


@dataclass(frozen=True)
class AttemptFolder:
    """The workers' account owns `inputs` and `output`. The rest is the agent's alone."""

    path: Path

    @classmethod
    def within(cls, work_folder: Path) -> Self:
        return cls(work_folder / f"{_PREFIX}{secrets.token_hex(8)}")

    @property
    def inputs(self) -> Path:
        return self.path / "inputs"

    @property
    def output(self) -> Path:
        return self.path / "output"

    @property
    def ca_file(self) -> Path:
        return self.path / "ca.pem"

    def log(self, rank: int) -> Path:
        return self.path / transfer.log_path(rank)

    async def fill(
        self,
        client: AttemptClient,
        claim: cluster_pb2.ClaimWorkersResponse,
        notice: Callable[[str], None],
    ) -> None:
        for folder in self.path, self.inputs, self.output, self.path / transfer.LOGS:
            folder.mkdir(0o700)
        for file in map(File.from_message, claim.inputs):
            if not await _fetch_intact(client, file, self.inputs, is_input=True):
                raise InputError(f'the coordinator\'s copy of "/{file.path}" is damaged')
        for path in claim.continued:
            await _fetch(client, path, self.output, is_input=False)
        for file in map(File.from_message, claim.checkpoints):
            with suppress(InputError):
                if await _fetch_intact(client, file, self.output, is_input=False):
                    break
            (self.output / file.path).unlink(missing_ok=True)
            notice(f"{file.path} is damaged or missing, so training goes on from before it")

    def hand_over(self, account: str, ca_file: Path | None) -> None:
        """Until now no other account could enter, and so none could swap a file for a link."""
        if ca_file is not None:
            shutil.copyfile(ca_file, self.ca_file)
            self.ca_file.chmod(0o644)
        if account:
            entry = pwd.getpwnam(account)
            for top in self.inputs, self.output:
                for path in top, *top.rglob("*"):
                    os.chown(path, entry.pw_uid, entry.pw_gid)
            self.path.chmod(0o711)

    def remove(self) -> None:
        keeper.remove_leftovers(MpiWorld((), name=self.path.name).shared_memory)
        shutil.rmtree(self.path, ignore_errors=True)


def remove_all(work_folder: Path) -> None:
    """What a killed agent left. Its jobs have gone on from the coordinator's files."""
    for path in work_folder.glob(_PREFIX + "[0-9a-f]" * 16):
        AttemptFolder(path).remove()


async def _fetch(client: AttemptClient, path: str, folder: Path, *, is_input: bool) -> Path:
    target = folder / transfer.checked_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as stream:
        await client.fetch(path, stream, is_input=is_input)
    return target


async def _fetch_intact(client: AttemptClient, file: File, folder: Path, *, is_input: bool) -> bool:
    target = await _fetch(client, file.path, folder, is_input=is_input)
    with target.open("rb") as stream:
        size = target.stat().st_size
        return await asyncio.to_thread(File.measure, file.path, stream, size) == file
