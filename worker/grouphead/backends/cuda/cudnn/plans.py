"""Convolutions as cuDNN Frontend graphs, and the plans of those and of attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from grouphead.backends.cuda.cudnn.attention import AttentionProblem, describe_attention
from grouphead.ir.ops import ConvGeometry
from grouphead.ir.shapes import Shape, channels_last_strides, contiguous_strides, describe
from grouphead.spec.job import Precision

POINTER_ALIGNMENT = 16

_MOST_SPATIAL_AXES = 3

_INEXACT = (
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "FFT",
    "WINOGRAD_TILE_6x6",
    "WINOGRAD_TILE_13x13",
)
"""Engines that we pass over at any precision. Large Winograd tiles lose digits.

An FFT turns a blank background into noise around zero, which flips ReLUs and pooling choices.
"""


@dataclass(frozen=True)
class ConvProblem:
    """One pass of a convolution, on dense tensors that share a layout and a type.

    `shapes` are those of the two operands and the result: x, weights and y for "fprop"; dy, weights
    and dx for "dgrad"; x, dy and dweights for "wgrad". An "fprop" may end with a bias and a ReLU.
    """

    kind: Literal["fprop", "dgrad", "wgrad"]
    geometry: ConvGeometry
    shapes: tuple[Shape, ...]
    channels_last: bool
    precision: Precision = "float32"
    deterministic: bool = False
    bias: bool = False
    relu: bool = False

    @property
    def tensor_shapes(self) -> tuple[Shape, ...]:
        """`shapes`, and then the bias's if there is one."""
        result = self.shapes[2]
        return self.shapes + ((1, result[1], *[1] * (len(result) - 2)),) * self.bias

    @property
    def unfused(self) -> "ConvProblem":
        return replace(self, bias=False, relu=False)

    @property
    def operands(self) -> str:
        """As messages show them."""
        return " with ".join(map(describe, self.shapes[:2]))


class ExecutionPlan(NamedTuple):
    """One built engine of a graph. `uids` are in the order of the problem's tensors.

    `name` is cuDNN's own for the engine and its settings.
    """

    problem: ConvProblem | AttentionProblem
    graph: Any
    number: int
    name: str
    uids: tuple[int, ...]
    workspace_bytes: int
    tensor_cores: bool


def build_plans(
    cudnn: Any, handle: int, architecture: int, problem: ConvProblem, only: str | None = None
) -> Iterator[ExecutionPlan]:
    """Those that are exact enough, or the one named, in the order of cuDNN's heuristics.

    `architecture` is the card's compute capability, as in 90. Each plan is built when it is asked
    for, since some are compiled. Building one takes none of its workspace.
    """
    if len(problem.geometry.stride) > _MOST_SPATIAL_AXES:
        return
    notes = [*_INEXACT, *["NONDETERMINISTIC"] * problem.deterministic]
    # The Frontend does not show an engine's notes, but it refuses to build a deselected one.
    ordinary = _Engines(cudnn, handle, architecture, problem, [*notes, "TENSOR_CORE"])
    offered = ordinary
    if problem.precision != "float32":
        offered = _Engines(cudnn, handle, architecture, problem, notes)
    for name, number in offered.numbers.items():
        if only in (None, name) and (workspace := offered.build(name)) is not None:
            tensor_cores = offered is not ordinary and ordinary.build(name) is None
            yield ExecutionPlan(
                problem, offered.graph, number, name, offered.uids, workspace, tensor_cores
            )


def build_attention_plan(
    cudnn: Any, handle: int, architecture: int, problem: AttentionProblem
) -> ExecutionPlan | None:
    """The heuristics' first that can be built. Each is compiled, which is too slow to time many."""
    notes = ["NONDETERMINISTIC"] * problem.deterministic
    engines = _Engines(cudnn, handle, architecture, problem, notes)
    for name, number in engines.numbers.items():
        if (workspace := engines.build(name)) is not None:
            return ExecutionPlan(
                problem, engines.graph, number, name, engines.uids, workspace, tensor_cores=True
            )
    return None


class _Engines:
    """What the heuristics list for a problem. Those that have one of `notes` cannot be built."""

    def __init__(
        self,
        cudnn: Any,
        handle: int,
        architecture: int,
        problem: ConvProblem | AttentionProblem,
        notes: Sequence[str],
    ) -> None:
        graph, tensors = _describe(cudnn, handle, architecture, problem)
        self._cudnn, self.graph = cudnn, graph
        self.numbers: dict[str, int] = {}
        with _unless_unsupported(cudnn):
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in notes])
            graph.check_support()
            for number in range(graph.get_execution_plan_count()):
                self.numbers.setdefault(graph.get_plan_name_at_index(number), number)
        self.uids = tuple(tensor.get_uid() for tensor in tensors)

    def build(self, name: str) -> int | None:
        """The bytes of its workspace, or None if it cannot be built."""
        if name in self.numbers:
            with _unless_unsupported(self._cudnn):
                self.graph.build_plan_at_index(self.numbers[name])
                return int(self.graph.get_workspace_size_plan_at_index(self.numbers[name]))
        return None


@contextmanager
def _unless_unsupported(cudnn: Any) -> Iterator[None]:
    try:
        yield
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
        # A refusal by one of cuDNN's descriptors arrives as a plain RuntimeError.
        if isinstance(error, RuntimeError) and "CUDNN_STATUS_NOT_SUPPORTED" not in str(error):
            raise


def _describe(
    cudnn: Any, handle: int, architecture: int, problem: ConvProblem | AttentionProblem
) -> tuple[Any, list[Any]]:
    real = cudnn.data_type.FLOAT
    is_narrow = isinstance(problem, AttentionProblem) or problem.precision == "bfloat16"
    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.BFLOAT16 if is_narrow else real,
        intermediate_data_type=real,
        compute_data_type=real,
        handle=handle,
        # Unless told, the Frontend asks libcudart, and fails where it finds both 12 and 13: on
        # any machine whose toolkit is of the other version than the wheels.
        sm_version=architecture,
    )
    if isinstance(problem, AttentionProblem):
        return graph, describe_attention(cudnn, graph, problem)
    strides = channels_last_strides if problem.channels_last else contiguous_strides
    first, second, shape, *bias = problem.tensor_shapes
    inputs = [graph.tensor(list(each), list(strides(each))) for each in (first, second, *bias)]

    def laid_out(tensor: Any) -> Any:
        # Left to itself, the Frontend picks a layout that differs between its versions.
        return tensor.set_dim(list(shape)).set_stride(list(strides(shape)))

    result = getattr(graph, f"conv_{problem.kind}")(
        *inputs[:2],
        padding=list(problem.geometry.pad),
        stride=list(problem.geometry.stride),
        dilation=list(problem.geometry.dilation),
    )
    if problem.bias:
        result = graph.bias(laid_out(result), inputs[2])
    if problem.relu:
        result = graph.relu(laid_out(result))
    return graph, [*inputs[:2], laid_out(result).set_output(True), *inputs[2:]]
