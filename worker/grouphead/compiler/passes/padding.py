"""Pads a bfloat16 convolution's few input channels with zeros, for the tensor cores.

cuDNN would otherwise make such a copy in its workspace, in forward and again in backward. Stored
weights keep their shape: forward pads its narrowed copy, and the weights' gradient drops the
padding. In tf32 cuDNN copies the images whatever their channels, so padding would only add to that.
"""

from dataclasses import replace

from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Constant
from grouphead.ir.ops import ConvBackwardWeights, ConvForward, Map, Op
from grouphead.ir.shapes import channels_last_strides, padded_shape
from grouphead.ir.tensors import Dtype, Storage, Tensor
from grouphead.ir.wiring import Value


def pad_channels(program: Program) -> Program:
    """A blob that only such convolutions read is taken in its padded form, and not copied."""
    listing = Listing(program)
    wanted = {index: each for index, op in enumerate(listing.ops) if (each := _operands(op))}
    if not wanted:
        return program
    copies = _copies_for(wanted, listing)
    blob_refs = dict(program.blob_refs)
    padded: dict[Tensor, Tensor] = {}
    replaced: dict[int, list[Op]] = {}
    for storage, ref in program.blob_refs.items():
        readers = listing.readers[storage]
        is_blob = isinstance(ref.blob, Value) and ref.part == "data"
        if is_blob and readers and all(_takes_whole(copies.get(each), listing) for each in readers):
            outs = [copies.pop(index).out for index in readers]
            form = _padded(outs[0])
            blob_refs[form.storage] = replace(blob_refs.pop(storage), part="padded")
            padded |= dict.fromkeys(outs, form)
            replaced |= {index: [] for index in readers}
    for index, copy in sorted(copies.items()):
        is_new = copy.out not in padded
        form = padded.setdefault(copy.out, _padded(copy.out))
        replaced[index] = [*[_zeroing(form)] * is_new, replace(copy, out=_part(form, copy.out))]
    for index, operands in wanted.items():
        before: list[Op] = []
        for name, tensor in operands.items():
            form = operands[name] = padded.get(tensor) or _padded(tensor)
            if tensor not in padded:
                before += [_zeroing(form), Map(_part(form, tensor), tensor)]
        replaced[index] = [*before, replace(listing.ops[index], **operands)]
    return replace(listing.rebuild(replaced), blob_refs=blob_refs)


def _operands(op: Op) -> dict[str, Tensor]:
    """Those to pad, by the names of their fields."""
    if not isinstance(op, ConvForward | ConvBackwardWeights) or op.geometry.groups > 1:
        return {}
    weights = op.weights if isinstance(op, ConvForward) else op.dweights
    has_few = padded_shape(op.x.shape) and padded_shape(weights.shape)
    if not (has_few and op.channels_last and op.x.storage.is_bfloat16):
        return {}
    return {"x": op.x, "weights": weights} if isinstance(op, ConvForward) else {"x": op.x}


def _copies_for(wanted: dict[int, dict[str, Tensor]], listing: Listing) -> dict[int, Map]:
    """The copies that make nothing but such an operand, and so may as well pad it."""
    found: dict[int, Map] = {}
    for tensor in {each for operands in wanted.values() for each in operands.values()}:
        uses = {
            (index, name, each)
            for index, op in enumerate(listing.ops)
            for name, each in op.operands()
            if each.storage is tensor.storage
        }
        copies = {
            index: op
            for index, name, each in uses
            if isinstance(op := listing.ops[index], Map)
            and (name, each) == ("out", tensor)
            and isinstance(op.expression, Tensor)
        }
        others = (use for use in uses if use[1] != "out" or use[0] not in copies)
        if listing.is_own(tensor) and all(
            wanted.get(index, {}).get(name) == tensor for index, name, _ in others
        ):
            found |= copies
    return found


def _takes_whole(copy: Map | None, listing: Listing) -> bool:
    """Whether it is the only source of its output: all of a storage that the program leaves be."""
    if copy is None or not isinstance(source := copy.expression, Tensor):
        return False
    is_whole = source.is_whole and source.shape == source.storage.shape == copy.out.shape
    writers = {op for op in listing.ops if isinstance(op, Map) and op.out == copy.out}
    return is_whole and writers == {copy} and not listing.changes([source], -1, len(listing.ops))


def _padded(tensor: Tensor) -> Tensor:
    shape = padded_shape(tensor.shape)
    assert shape is not None
    storage = Storage(f"{tensor.storage.name}, padded", shape, Dtype.BFLOAT16)
    return Tensor(shape, storage, channels_last_strides(shape))


def _part(padded: Tensor, original: Tensor) -> Tensor:
    return padded.narrow(1, 0, original.shape[1])


def _zeroing(padded: Tensor) -> Map:
    return Map(padded, Constant(0))
