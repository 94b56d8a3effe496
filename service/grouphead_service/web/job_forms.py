"""The forms that submit and steer a cluster's jobs. Each makes the request that a client would."""

import asyncio
import secrets
from typing import Any

from starlette.responses import Response

from grouphead.errors import InputError
from grouphead.spec.units import parse_duration, parse_size
from grouphead.spec.yaml_text import format_yaml
from grouphead_api.v1 import jobs_pb2
from grouphead_service.calls import limit_or_zero, message
from grouphead_service.coordinator.actions import UserActions
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import BusyError, DeniedError, NotFoundError
from grouphead_service.jobs.admission import fingerprint
from grouphead_service.web.runs import Runs, without_defaults
from grouphead_service.web.visits import Page, Visit, go_to


class JobForms:
    def __init__(self, coordinator: Coordinator, runs: Runs) -> None:
        self._store, self._runs = coordinator.store, runs
        self._actions = UserActions(coordinator)

    def pages(self) -> list[Page]:
        return [
            Page("/submit", self._show_form),
            Page("/submit", self._submit, "POST"),
            Page("/jobs/{job}/cancel", self._cancel, "POST"),
            Page("/jobs/{job}/resume", self._resume, "POST"),
            Page("/jobs/{job}/priority", self._set_priority, "POST"),
            Page("/jobs/{job}/delete", self._delete, "POST"),
        ]

    async def _show_form(self, visit: Visit) -> Response:
        if not visit.query("copy"):
            return await _form(visit, 200)
        job = self._actions.owned(visit.caller, visit.query("copy"), "copy")
        folder = self._store.spec(job)[1]
        settings = await self._runs.settings(visit.caller, job.id)
        text = await asyncio.to_thread(format_yaml, without_defaults(settings))
        return await _form(visit, 200, text=text, copy=job.id, working_folder=folder)

    async def _submit(self, visit: Visit) -> Response:
        """The form's key keeps a second click from queueing a second job.

        A form that the browser went back to has its old key, so what it holds counts too.
        """
        text = visit.form.get("yaml", "").replace("\r\n", "\n")
        fields = {name: visit.field(name) for name in ("copy", "working_folder", "priority")}
        try:
            request = jobs_pb2.SubmitJobRequest(
                yaml=text,
                copy_of=fields["copy"],
                working_folder=fields["working_folder"],
                priority=visit.number("priority") or 0,
                key=visit.field("key"),
            )
            request.key = request.key and fingerprint(request)
            job = await self._actions.submit(visit.caller, request)
        except (InputError, DeniedError, NotFoundError, BusyError) as error:
            line = (isinstance(error, InputError) and error.where and error.where.line) or 0
            quoted = "".join(text.split("\n")[line - 1 : line])[:300]
            code = 403 if isinstance(error, DeniedError) else 400
            fault = {"problem": str(error)[:2000], "line": line, "quoted": quoted}
            return await _form(visit, code, text=text, **fault, **fields)
        return go_to(f"/jobs/{job.id}")

    async def _cancel(self, visit: Visit) -> Response:
        job = await self._actions.cancel(visit.caller, visit.job_id, bool(visit.field("force")))
        return go_to(f"/jobs/{job.id}")

    async def _resume(self, visit: Visit) -> Response:
        request = message(
            jobs_pb2.ResumeJobRequest,
            time_limit=limit_or_zero(parse_duration, visit.field("time_limit") or None),
            host_memory=limit_or_zero(parse_size, visit.field("host_memory") or None),
            job_id=visit.job_id,
            workers=visit.number("workers"),
            max_iter=visit.number("max_iter"),
            epochs=visit.number("epochs"),
            patience=visit.number("patience"),
        )
        return go_to(f"/jobs/{(await self._actions.resume(visit.caller, request)).id}")

    async def _set_priority(self, visit: Visit) -> Response:
        if (priority := visit.number("priority")) is None:
            raise InputError("the priority is empty; give a whole number")
        job = await self._actions.set_priority(visit.caller, visit.job_id, priority)
        return go_to(f"/jobs/{job.id}")

    async def _delete(self, visit: Visit) -> Response:
        await self._actions.delete(visit.caller, visit.job_id)
        return go_to("/")


async def _form(visit: Visit, code: int, **values: Any) -> Response:
    empty = dict.fromkeys(("text", "copy", "working_folder", "priority", "problem", "line"), "")
    return await visit.page("submit.html", code, key=secrets.token_hex(16), **empty | values)
