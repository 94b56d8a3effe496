"""The solver's settings, under Caffe's names."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from grouphead.spec.base import Count, Lower, Name, PositiveCount, Repeated, Spec, Upper
from grouphead.spec.net import NetState

SolverType = Literal[
    "SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW", "LARS", "LAMB"
]
_Policy = Literal[
    "fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "cosine", "plateau"
]
Goal = Literal["min", "max"]
_Epochs = Annotated[float, Field(gt=0, lt=2**31)]
_Multipliers = dict[Name, Annotated[float, Field(ge=0)]]

ADAM_TYPES = ("Adam", "AdamW", "LAMB")

STEPS_FOR_EPOCHS = {
    "epochs": ("max_iter",),
    "warmup_epochs": ("warmup_iter",),
    "step_epochs": ("stepsize", "stepvalue"),
}
"""Each key that counts epochs, and those that it sets once the data's size is known."""

# Adam keeps Caffe's momentum of zero. These are not Caffe's, and take their authors' values.
_OWN_DEFAULTS = {
    "AdamW": {"momentum": 0.9},
    "LARS": {"momentum": 0.9},
    "LAMB": {"momentum": 0.9, "delta": 1e-6},
}

_LESS_IS_BETTER = re.compile(
    r"loss|error|perplexity|distance|entropy|divergence"
    r"|(?<![a-z])(err|cost|mae|r?mse|mape|nll|ppl|bp[bc]|[wce]er|epe|fid|f[pn]r|l[12])(?![a-z])",
    re.IGNORECASE,
)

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


def goal_by_name(output: str) -> Goal:
    """Losses and errors are minimised, and all else is maximised."""
    # What follows one of Confusion's results is the name of a class.
    output = re.sub(r"^.*?/(precision|recall|f1|iou)/.*", r"\1", output, flags=re.DOTALL)
    return "min" if _LESS_IS_BETTER.search(output) else "max"


def _spelt_as_caffe_does(value: Any) -> Any:
    spellings = {name.lower(): name for name in get_args(SolverType)}
    return spellings.get(value.lower(), value) if isinstance(value, str) else value


def _may_be_unusual(name: str, value: float, earlier: dict[str, Any]) -> bool:
    """Not where Caffe refuses it too, or where every update would be NaN."""
    is_adam = earlier.get("type") in ADAM_TYPES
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

    Either `max_iter` or `epochs` is needed.
    """

    unusual_values: bool = False
    type: Annotated[SolverType, BeforeValidator(_spelt_as_caffe_does)] = "SGD"
    base_lr: float
    max_iter: Count
    epochs: _Epochs | None = None
    epoch_size: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    momentum: float = 0
    momentum2: float = 0.999
    rms_decay: float = 0.99
    delta: float = 1e-8
    trust_coefficient: Annotated[float, Field(gt=0)] = 0.001
    weight_decay: float = 0
    decay_biases_and_norms: bool = True
    lr_mult: _Multipliers = Field(default_factory=dict)
    decay_mult: _Multipliers = Field(default_factory=dict)
    regularization_type: Upper[Literal["L1", "L2"]] = "L2"
    clip_gradients: float | None = None
    lr_policy: Lower[_Policy] = "fixed"
    gamma: float | None = None
    power: float | None = None
    stepsize: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    stepvalue: Repeated[Count] | None = None
    min_lr: Annotated[float, Field(ge=0)] = 0
    warmup_iter: Count = 0
    warmup_epochs: Annotated[float, Field(ge=0, lt=2**31)] | None = None
    step_epochs: Repeated[_Epochs] | None = None
    plateau_patience: PositiveCount = 2
    ema: Annotated[float, Field(ge=0, lt=1)] | None = None
    keep_best: Name | None = None
    goal: Lower[Goal] | None = None
    patience: PositiveCount | None = None
    min_delta: Annotated[float, Field(ge=0)] = 0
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

    _steps_per_epoch: Fraction | None = PrivateAttr(None)

    @property
    def steps_per_epoch(self) -> Fraction | None:
        """It is known after `with_epoch_of`, and is neither stored nor sent."""
        return self._steps_per_epoch

    @property
    def is_length_known(self) -> bool:
        """With `epochs`, `max_iter` is zero until the data has been opened."""
        return self.epochs is None or self.max_iter > 0

    @property
    def watching(self) -> list[str]:
        """The settings that follow the `watched` test output."""
        keys = [key for key in ("keep_best", "patience") if getattr(self, key) is not None]
        return keys + ['lr_policy "plateau"'] * (self.lr_policy == "plateau")

    @property
    def watched(self) -> str:
        return self.keep_best or "loss"

    @property
    def tests_each_epoch(self) -> bool:
        return not self.test_interval and bool(self.epochs or self.watching)

    @property
    def epoch_keys(self) -> list[str]:
        """The settings that need the length of an epoch."""
        keys = [key for key in STEPS_FOR_EPOCHS if getattr(self, key) is not None]
        return keys + (self.watching if self.tests_each_epoch else [])

    @property
    def derived_keys(self) -> set[str]:
        counted = (key for key in STEPS_FOR_EPOCHS if getattr(self, key) is not None)
        return {each for key in counted for each in STEPS_FOR_EPOCHS[key]}

    def with_epoch_of(self, steps: Fraction) -> Self:
        """An epoch ends with the step that takes its last sample. The next takes the rest."""

        def end_of(epochs: float) -> int:
            # By way of text, so that 0.1 is a tenth.
            if (end := math.ceil(Fraction(str(epochs)) * steps)) >= 2**31:
                raise OverflowError(f"{epochs:g} epochs are over {2**31 - 1:,} steps; use fewer")
            return end

        counts: dict[str, object] = {}
        if self.epochs is not None:
            counts["max_iter"] = end_of(self.epochs)
        if self.warmup_epochs is not None:
            counts["warmup_iter"] = end_of(self.warmup_epochs)
        if self.step_epochs:
            ends = tuple(map(end_of, self.step_epochs))
            counts |= {"stepsize": ends[0], "stepvalue": ends}
        settled = self.model_copy(update=counts)
        settled._steps_per_epoch = steps
        return settled

    @property
    def history_count(self) -> int:
        """The numbers that the solver keeps for each weight."""
        return 2 if self.type in ("AdaDelta", *ADAM_TYPES) else 1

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
    def _with_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        defaults: dict[str, Any] = {
            **_OWN_DEFAULTS.get(str(_spelt_as_caffe_does(given.get("type"))), {})
        }
        if given.get("epochs") is not None and given.get("max_iter") is None:
            given = given | {"max_iter": 0}
        if str(given.get("lr_policy")).lower() == "plateau":
            defaults["gamma"] = 0.1
        return defaults | given

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        self._check_control()
        needs = [
            key for key in POLICY_NEEDS.get(self.lr_policy, ()) if key not in self.derived_keys
        ]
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

    def _check_control(self) -> None:
        if self.step_epochs is not None:
            is_one = len(self.step_epochs) == 1 and self.lr_policy in ("step", "sigmoid")
            if not (is_one or (self.step_epochs and self.lr_policy == "multistep")):
                raise ValueError(
                    'step_epochs is one number for lr_policy "step", or a list for "multistep"'
                )
        if self.lr_policy == "plateau" and not 0 < (self.gamma or 0) < 1:
            raise ValueError('lr_policy "plateau" multiplies by gamma; set it between 0 and 1')
        if self.type in ("LARS", "LAMB") and self.regularization_type == "L1":
            raise ValueError(f"{self.type} has no L1 decay; remove regularization_type")
