"""Keeps images channels-last between visible blobs, for back ends that are faster that way.

A storage gets a channels-last twin on demand. The pass follows which of the two holds the current
values, points each op at the one that suits it, and copies across only where an op must have the
other.
"""

import operator
from dataclasses import replace

from grouphead.compiler.program import LayerOps, Program
from grouphead.ir.frames import frame_of
from grouphead.ir.ops import ImageOp, Map, Op, Reduce
from grouphead.ir.shapes import channels_last_strides, contiguous_strides
from grouphead.ir.tensors import Storage, Tensor


def use_channels_last(program: Program) -> Program:
    rewriter = _Rewriter(program)
    forward = tuple(map(rewriter.rewrite, program.forward))
    rewriter.forget_visible()
    backward = tuple(map(rewriter.rewrite, program.backward))
    return replace(program, forward=forward, backward=backward)


class _Rewriter:
    """A layout is named by a boolean: whether it is channels-last."""

    def __init__(self, program: Program) -> None:
        self._visible = program.blob_refs.keys()
        self._twins: dict[Storage, Storage] = {}
        self._current: dict[Storage, set[bool]] = {}
        self._ops: list[Op] = []
        self._fixed_notes = _fixed_notes(program)
        self.forget_visible()

    def forget_visible(self) -> None:
        """User code may write to visible blobs between forward and backward."""
        self._current.update({storage: {False} for storage in self._visible})

    def rewrite(self, stage: LayerOps) -> LayerOps:
        self._ops = []
        for op in stage.ops:
            if isinstance(op, Map | Reduce):
                self._rewrite_strided(op)
            else:
                self._rewrite_dense(op)
        return replace(stage, ops=tuple(self._ops))

    def _rewrite_strided(self, op: Map | Reduce) -> None:
        """These ops take any strides, so they follow their operands.

        But arithmetic is quick only where all lie alike, which is worth a copy of the others.
        """
        read = [tensor for name, tensor in op.operands() if name != "out"]
        movable = [tensor for tensor in read if _can_move(tensor)]
        preferred = any(self._current.get(tensor.storage) == {True} for tensor in movable)
        layouts = {tensor.storage: self._available(tensor, preferred) for tensor in read}
        layouts.update({tensor.storage: False for tensor in read if not _can_move(tensor)})
        out = op.out
        keeps_contents = op.adds_to_outputs or out.size < out.storage.size
        if preferred and _is_arithmetic_on_images(op):
            layouts = {tensor.storage: _can_move(tensor) for _, tensor in op.operands()}
        elif out.storage in self._visible or not _can_move(out):
            layouts[out.storage] = False
        else:
            layouts.setdefault(
                out.storage, self._available(out, preferred) if keeps_contents else preferred
            )
        for tensor in read + [out] * keeps_contents:
            self._require(tensor.storage, layouts[tensor.storage])
        self._ops.append(op.with_tensors(lambda t: self._view(t, layouts[t.storage])))
        self._current[out.storage] = {layouts[out.storage]}
        if out.storage in self._visible:
            self._require(out.storage, False)

    def _rewrite_dense(self, op: Op) -> None:
        operands = dict(op.operands())
        images = _movable_images(op)
        if any(tensor.storage in self._fixed_notes for tensor in images.values()):
            images = {}
        layouts = {name: name in images and _can_move(tensor) for name, tensor in operands.items()}
        for name, tensor in operands.items():
            if name not in op.outputs or op.adds_to_outputs or tensor.size < tensor.storage.size:
                self._require(tensor.storage, layouts[name])
        if images:
            moved = {name: self._image(tensor, layouts[name]) for name, tensor in images.items()}
            op = replace(op, channels_last=True, **moved)  # type: ignore[call-arg]
        self._ops.append(op)
        for name in operands.keys() & op.outputs:
            storage = operands[name].storage
            self._current[storage] = {layouts[name]}
            if storage in self._visible:
                self._require(storage, False)

    def _available(self, tensor: Tensor, preferred: bool) -> bool:
        current = self._current.get(tensor.storage, {preferred})
        return preferred if preferred in current else not preferred

    def _require(self, storage: Storage, layout: bool) -> None:
        current = self._current.setdefault(storage, {layout})
        if layout not in current:
            whole = Tensor(storage.shape, storage, contiguous_strides(storage.shape))
            self._ops.append(Map(self._view(whole, layout), self._view(whole, not layout)))
            current.add(layout)

    def _image(self, tensor: Tensor, layout: bool) -> Tensor:
        return replace(self._view(tensor, layout), strides=channels_last_strides(tensor.shape))

    def _view(self, tensor: Tensor, layout: bool) -> Tensor:
        if not layout:
            return tensor
        storage = tensor.storage
        if storage not in self._twins:
            self._twins[storage] = Storage(f"{storage.name}, channels last", storage.shape)
        strides = channels_last_strides(storage.shape)
        offset = tensor.offset and sum(map(operator.mul, _corner(tensor), strides))
        return Tensor(tensor.shape, self._twins[storage], strides, offset)


def _movable_images(op: Op) -> dict[str, Tensor]:
    """All of an op's images by name, or none if any cannot be channels-last."""
    names = op.images if isinstance(op, ImageOp) else ()
    images = {name: tensor for name, tensor in op.operands() if name in names}
    return images if all(_can_move(each) or _is_both(each) for each in images.values()) else {}


def _fixed_notes(program: Program) -> set[Storage]:
    """The notes of which one op must keep Caffe's layout, so that the other must too."""
    stages = (*program.forward, *program.backward)
    ops = [op for stage in stages for op in stage.ops if isinstance(op, ImageOp)]
    fixed = {tensor.storage for op in ops if not _movable_images(op) for _, tensor in op.operands()}
    return fixed & {op.notes.storage for op in ops if op.notes}


def _can_move(tensor: Tensor) -> bool:
    """Whether the tensor is a box within an image storage whose two layouts differ."""
    shape = tensor.storage.shape
    if len(shape) < 3 or tensor.strides != contiguous_strides(shape):
        return False
    is_box = tensor.shape == shape or all(
        start + length <= whole
        for start, length, whole in zip(_corner(tensor), tensor.shape, shape, strict=True)
    )
    return is_box and not _is_both(Tensor(shape, tensor.storage, tensor.strides))


def _corner(tensor: Tensor) -> list[int]:
    """Where in its storage, taken as row-major, the tensor starts."""
    shape = tensor.storage.shape
    axes = zip(shape, contiguous_strides(shape), strict=True)
    return [tensor.offset and tensor.offset // stride % length for length, stride in axes]


def _is_arithmetic_on_images(op: Map | Reduce) -> bool:
    """Whether the op is no mere copy, and each storage that it uses can move with all its views."""
    frame = None if isinstance(op.expression, Tensor) else frame_of([op])
    tensors = [tensor for _, tensor in op.operands()]
    return (
        frame is not None
        and all(_can_move(tensor) == (frame.role(tensor) == "full") for tensor in tensors)
        and len({tensor.storage for tensor in tensors}) == len(set(tensors))
    )


def _is_both(tensor: Tensor) -> bool:
    """With one channel or one pixel, the two layouts are the same."""
    return tensor.is_contiguous and tensor.is_channels_last
