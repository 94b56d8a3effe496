# ruff: noqa: N802 (gRPC finds a handler by the name of its RPC)

from grouphead_api.v1 import admin_pb2 as admin
from grouphead_api.v1 import admin_pb2_grpc
from grouphead_service.auth.guard import CALLER
from grouphead_service.coordinator.actions import UserActions
from grouphead_service.coordinator.admin_actions import AdminActions
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.status import ROLES_BY_NUMBER


class AdminService(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._actions = AdminActions(coordinator)
        self._user_actions = UserActions(coordinator)
        self._tokens = coordinator.tokens

    async def CreateToken(
        self, request: admin.CreateTokenRequest, context: object
    ) -> admin.CreateTokenResponse:
        role = ROLES_BY_NUMBER.get(request.role)
        token, secret = await self._actions.create_token(CALLER.get(), request.name, role)
        return admin.CreateTokenResponse(token=token.to_message(), secret=secret)

    async def ListTokens(
        self, request: admin.ListTokensRequest, context: object
    ) -> admin.ListTokensResponse:
        return admin.ListTokensResponse(tokens=[t.to_message() for t in self._tokens.valid()])

    async def RevokeToken(
        self, request: admin.RevokeTokenRequest, context: object
    ) -> admin.RevokeTokenResponse:
        revoked = await self._actions.revoke_token(CALLER.get(), request.id_or_name)
        return admin.RevokeTokenResponse(tokens=[token.to_message() for token in revoked])

    async def SetUser(
        self, request: admin.SetUserRequest, context: object
    ) -> admin.SetUserResponse:
        given = {field.name: value for field, value in request.limits.ListFields()}
        changes = dict.fromkeys(request.clear) | given
        user = await self._user_actions.set_user(CALLER.get(), request.name, changes)
        return admin.SetUserResponse(user=user.to_message())

    async def ForgetHost(
        self, request: admin.ForgetHostRequest, context: object
    ) -> admin.ForgetHostResponse:
        await self._actions.forget_host(request.name)
        return admin.ForgetHostResponse()
