"""`caffe.NCCL`, with which a script connects the solvers of processes that it has started."""

import os
from typing import Any

from grouphead.comm.nccl import new_unique_id
from grouphead.errors import InputError
from grouphead.host.links import nccl_choices, nccl_settings, unless_chosen
from grouphead.pycaffe import defaults
from grouphead.pycaffe.teams import Processes, Team


class NCCL:
    """Connects the solvers of the processes that give the same `uid`. It waits for all of them.

    They then exchange their gradients in every step. `add_callback` and `after_backward` take this
    object, as Caffe needs them to, and do nothing with it.
    """

    def __init__(self, solver: Any, uid: bytes | str) -> None:
        self._team: Team = solver._team
        if isinstance(self._team, Processes):
            _stay_on_this_host()
            self._team.join(uid.encode("latin-1") if isinstance(uid, str) else uid)
        elif defaults.solver_count() > 1 and self._team.repeats == 1:
            raise InputError("call set_solver_count and set_solver_rank before making the solver")

    @staticmethod
    def new_uid() -> bytes:
        """The process that makes it must live until all the solvers have been connected."""
        _stay_on_this_host()
        return new_unique_id()

    def bcast(self) -> None:
        """Gives every solver the weights and the history of rank 0's."""
        if isinstance(self._team, Processes):
            self._team.share_weights()


def _stay_on_this_host() -> None:
    if not (chosen := nccl_choices(os.environ)).get("NCCL_SOCKET_IFNAME"):
        os.environ.update(unless_chosen(nccl_settings(os.environ, None), chosen))
