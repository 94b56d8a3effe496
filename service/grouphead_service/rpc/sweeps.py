# ruff: noqa: N802 (gRPC finds a handler by the name of its RPC)

from collections.abc import AsyncIterator
from contextlib import aclosing

from grouphead_api.v1 import sweeps_pb2 as sweeps
from grouphead_api.v1 import sweeps_pb2_grpc
from grouphead_service.auth.guard import CALLER
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.coordinator.sweep_actions import SweepActions


class SweepService(sweeps_pb2_grpc.SweepServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._actions = SweepActions(coordinator)

    async def SubmitSweep(
        self, request: sweeps.SubmitSweepRequest, context: object
    ) -> sweeps.SubmitSweepResponse:
        status = await self._actions.submit_sweep(CALLER.get(), request)
        return sweeps.SubmitSweepResponse(sweep=status.to_message())

    async def GetSweep(
        self, request: sweeps.GetSweepRequest, context: object
    ) -> sweeps.GetSweepResponse:
        status = self._actions.sweep(CALLER.get(), request.sweep_id)
        return sweeps.GetSweepResponse(sweep=status.to_message())

    async def ListSweeps(
        self, request: sweeps.ListSweepsRequest, context: object
    ) -> sweeps.ListSweepsResponse:
        page = request.owner, request.page_token
        found, token = await self._actions.sweep_page(CALLER.get(), *page)
        messages = [each.to_message() for each in found]
        return sweeps.ListSweepsResponse(sweeps=messages, next_page_token=token)

    async def WatchSweep(
        self, request: sweeps.WatchSweepRequest, context: object
    ) -> AsyncIterator[sweeps.WatchSweepResponse]:
        async with aclosing(self._actions.follow_sweep(CALLER.get(), request.sweep_id)) as states:
            async for status in states:
                yield sweeps.WatchSweepResponse(sweep=status.to_message())

    async def CancelSweep(
        self, request: sweeps.CancelSweepRequest, context: object
    ) -> sweeps.CancelSweepResponse:
        status = await self._actions.cancel_sweep(CALLER.get(), request.sweep_id, request.force)
        return sweeps.CancelSweepResponse(sweep=status.to_message())

    async def DeleteSweep(
        self, request: sweeps.DeleteSweepRequest, context: object
    ) -> sweeps.DeleteSweepResponse:
        sweep_id = await self._actions.delete_sweep(CALLER.get(), request.sweep_id)
        return sweeps.DeleteSweepResponse(sweep_id=sweep_id)
