"""Stands in for NVML, which sees every card whatever CUDA_VISIBLE_DEVICES says."""

import os
import sys
from types import SimpleNamespace

from tests.emulator.machine import CARD_BYTES, CARD_NAME, machine

NVML_ERROR_UNINITIALIZED = 1
NVML_ERROR_INVALID_ARGUMENT = 2
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_GPU_IS_LOST = 15
NVML_ERROR_RESET_REQUIRED = 16

_users = []


class NVMLError(Exception):
    def __init__(self, *args):
        super().__init__(*args)
        [self.value] = args


class NVMLLibraryMismatchError(Exception):
    pass


def nvmlInit():
    _users.append(None)


def nvmlShutdown():
    _require_init()
    _users.pop()


def nvmlDeviceGetCount():
    _require_init()
    return len(machine.cards)


def nvmlDeviceGetHandleByIndex(index):
    if not 0 <= index < nvmlDeviceGetCount():
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    return machine.cards[index]


def nvmlDeviceGetHandleByUUID(uuid):
    _require_init()
    for card in machine.cards:
        if card.uuid == uuid:
            return card
    raise NVMLError(NVML_ERROR_NOT_FOUND)


def nvmlDeviceGetComputeRunningProcesses(handle):
    """Each process has a machine of its own, and so sees no other on a card."""
    _require_init()
    return [SimpleNamespace(pid=os.getpid())] if handle.has_context else []


def nvmlDeviceGetMPSComputeRunningProcesses(handle):
    _require_init()
    return []


def nvmlSystemGetProcessName(pid):
    _require_init()
    return sys.executable


def nvmlDeviceGetUUID(handle):
    _require_init()
    return handle.uuid


def nvmlDeviceGetName(handle):
    _require_init()
    return CARD_NAME


def nvmlDeviceGetMemoryInfo(handle):
    _require_init()
    used = handle.used_bytes
    return SimpleNamespace(total=CARD_BYTES, used=used, free=CARD_BYTES - used)


def nvmlDeviceGetUtilizationRates(handle):
    _require_init()
    return SimpleNamespace(gpu=getattr(handle, "utilization", 0), memory=0)


def _require_init():
    if not _users:
        raise NVMLError(NVML_ERROR_UNINITIALIZED)
