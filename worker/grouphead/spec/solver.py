"""The solver's settings, under Caffe's names."""

import math
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from grouphead.spec.base import Count, Lower, Name, PositiveCount, Repeated, Spec, Upper
from grouphead.spec.net import NetState

SolverType = Literal["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW"]
_Policy = Literal["fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "cosine"]

MAX_TEST_NETS = 64

# Zero, or a number that float32 flushes to it, would divide zero by zero.
LEAST_DELTA = 1e-30

USUAL_RANGES: dict[str, tuple[float, float]] = {
    "base_lr": (0.0, math.inf),
    "momentum": (0.0, 1.0),
    "momentum2": (0.0, 1.0),
    "rms_decay": (0.0, 1.0),
    "delta": (LEAST_DELTA, math.inf),
    "weight_decay": (0.0, math.inf),
    "stepsize": (1, math.inf),
}
"""From the first number to below the second. Any other value is probably a mistake."""

POLICY_NEEDS = {
    "step": ("gamma", "stepsize"),
    "exp": ("gamma",),
    "inv": ("gamma", "power"),
    "multistep": ("gamma", "stepvalue"),
    "poly": ("power",),
    "sigmoid": ("gamma", "stepsize"),
}


def is_usual(name: str, value: float) -> bool:
    least, limit = USUAL_RANGES.get(name, (-math.inf, math.inf))
    return least <= value < limit


def _spelt_as_caffe_does(value: Any) -> Any:
    spellings = {name.lower(): name for name in get_args(SolverType)}
    return spellings.get(value.lower(), value) if isinstance(value, str) else value


def _may_be_unusual(name: str, value: float, earlier: dict[str, Any]) -> bool:
    """Not where Caffe refuses it too, or where every update would be NaN."""
    is_adam = earlier.get("type") in ("Adam", "AdamW")
    is_possible = {
        "momentum": not is_adam or abs(value) < 1,
        "momentum2": abs(value) <= 1,
        "rms_decay": False,
        "delta": abs(value) >= LEAST_DELTA,
        "stepsize": earlier.get("lr_policy") != "step",
    }
    return bool(earlier.get("unusual_values")) and is_possible.get(name, True)


class StateChange(Spec):
    """What a solver adds to its net's state: more stages, and another level."""

    level: int | None = None
    stage: Repeated[str] = ()

    def applied_to(self, state: NetState) -> NetState:
        level = state.level if self.level is None else self.level
        return state.model_copy(update={"level": level, "stage": state.stage + self.stage})


class SolverSpec(Spec):
    """An interval of zero means never. A job also evaluates and checkpoints at its end.

    `test_iter` and `test_state` have an item for each test net. `test_iter` limits an evaluation
    to so many batches; a net with its own data layers needs it. With a `snapshot_prefix`, which
    starts in the output folder, each checkpoint is also written as Caffe's pair of files. With
    `caffe_log`, Caffe's log is written too, and `test_compute_loss` adds the total loss to it.
    """

    unusual_values: bool = False
    type: Annotated[SolverType, BeforeValidator(_spelt_as_caffe_does)] = "SGD"
    base_lr: float
    max_iter: Count
    momentum: float = 0
    momentum2: float = 0.999
    rms_decay: float = 0.99
    delta: float = 1e-8
    weight_decay: float = 0
    regularization_type: Upper[Literal["L1", "L2"]] = "L2"
    clip_gradients: float | None = None
    lr_policy: Lower[_Policy] = "fixed"
    gamma: float | None = None
    power: float | None = None
    stepsize: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    stepvalue: Repeated[Count] | None = None
    min_lr: Annotated[float, Field(ge=0)] = 0
    warmup_iter: Count = 0
    display: Count = 100
    average_loss: PositiveCount = 1
    train_state: StateChange = Field(default_factory=StateChange)
    test_state: Annotated[Repeated[StateChange], Field(max_length=MAX_TEST_NETS)] = ()
    test_iter: Annotated[Repeated[Count], Field(max_length=MAX_TEST_NETS)] = ()
    test_interval: Count = 0
    test_initialization: bool = False
    test_compute_loss: bool = False
    eval_type: Lower[Literal["classification", "detection"]] = "classification"
    ap_version: Literal["11point", "MaxIntegral", "Integral"] = "Integral"
    show_per_class_result: bool = False
    snapshot: Count = 0
    snapshot_prefix: Name | None = None
    snapshot_format: Upper[Literal["BINARYPROTO", "HDF5"]] = "BINARYPROTO"
    snapshot_after_train: bool = True
    debug_info: bool = False
    caffe_log: bool = False

    @property
    def history_count(self) -> int:
        """The numbers that the solver keeps for each weight."""
        return 2 if self.type in ("AdaDelta", "Adam", "AdamW") else 1

    def is_snapshot_due(self, step: int) -> bool:
        return self.snapshot > 0 and step % self.snapshot == 0

    @field_validator(*USUAL_RANGES)
    @classmethod
    def _is_in_range(cls, value: float | None, info: ValidationInfo) -> float | None:
        name = str(info.field_name)
        if value is None or is_usual(name, value) or _may_be_unusual(name, value, info.data):
            return value
        least, limit = USUAL_RANGES[name]
        if value < least:
            raise PydanticKnownError("greater_than_equal", {"ge": least})
        raise PydanticKnownError("less_than", {"lt": limit})

    @model_validator(mode="before")
    @classmethod
    def _adamw_has_momentum(cls, given: Any) -> Any:
        """Adam keeps Caffe's default of zero. AdamW is not Caffe's, and takes its authors'."""
        if isinstance(given, dict) and _spelt_as_caffe_does(given.get("type")) == "AdamW":
            return {"momentum": 0.9} | given
        return given

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        needs = POLICY_NEEDS.get(self.lr_policy, ())
        if missing := [name for name in needs if getattr(self, name) is None]:
            raise ValueError(f'lr_policy "{self.lr_policy}" needs {" and ".join(missing)}; add it')
        if self.momentum and self.type in ("AdaGrad", "RMSProp"):
            raise ValueError(f"{self.type} has no momentum; remove it")
        if self.min_lr > max(self.base_lr, 0):
            raise ValueError(f"min_lr {self.min_lr:g} is above base_lr {self.base_lr:g}; lower it")
        if self.test_state and self.test_iter and len(self.test_state) != len(self.test_iter):
            raise ValueError(
                f"there are {len(self.test_state)} test_state(s) for {len(self.test_iter)} "
                "test_iter(s); give one of each for each test net"
            )
        return self
