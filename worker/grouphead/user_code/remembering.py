"""Finds, in a layer's source, whether one forward pass may depend on those before it.

It errs towards yes, since the only cost of that is a test which the workers cannot divide.
"""

import ast
import inspect
from collections.abc import Iterable
from types import FunctionType, ModuleType

import numpy as np

from grouphead.user_code.attributes import syntax_of

_READING_METHODS = {*dir(np.ndarray), *dir(str), "get", "items", "keys", "values"}
"""These change nothing, if what they return is used."""


def remembers_passes(layer_class: type) -> bool:
    """Whether a pass changes something that it has read without first setting it."""
    for forward in ("forward", "forward_gpu"):
        walk = _Walk(layer_class)
        try:
            walk.method("reshape")
            walk.method(forward)
        except (OSError, SyntaxError):
            return True  # It has no source, as in an interactive session.
        if walk.changed & walk.inherited:
            return True
    return False


class _Walk(ast.NodeVisitor):
    """Goes through a pass in the order in which it runs. A *place* outlives the pass."""

    def __init__(self, layer_class: type) -> None:
        self.changed: set[str] = set()
        self.inherited: set[str] = set()
        self._class = layer_class
        self._fresh: set[str] = set()
        self._stack: list[FunctionType] = []
        self._aliases: dict[str, str] = {}

    def method(self, name: str) -> None:
        """A call of a method that is already running is taken to mean its base class's."""
        found = (vars(base).get(name) for base in self._class.__mro__)
        functions = [inspect.unwrap(each) for each in found if inspect.isfunction(each)]
        for function in [each for each in functions if each not in self._stack][:1]:
            outer, self._aliases = self._aliases, {}
            self._stack.append(function)
            self.visit(syntax_of(function))
            self._stack.pop()
            self._aliases = outer

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._fresh = self._branch(node.body) & self._branch(node.orelse)

    def visit_For(self, node: ast.For) -> None:
        self.visit(node.iter)
        self._alias(node.target, node.iter)
        self._branch([*node.body, *node.orelse])

    def visit_While(self, node: ast.While | ast.Try) -> None:
        self._branch(ast.iter_child_nodes(node))

    def visit_Try(self, node: ast.Try) -> None:
        self.visit_While(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for target in node.targets:
            for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                self._assign(each, node.value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        self._update(self._place(node.target))

    def visit_Expr(self, node: ast.Expr) -> None:
        match node.value:
            case ast.Call(func=ast.Attribute(value=target, attr="fill")):
                self._assign(ast.Subscript(target, ast.Constant(...), ast.Store()), node.value)
                return
            case ast.Call(func=ast.Attribute(value=target), args=given) if not any(
                map(_is_self, given)
            ):
                self._update(self._place(target))
        self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        outputs = [each.value for each in node.keywords if each.arg == "out"]
        self.changed.update(map(self._place, outputs))
        self.generic_visit(node)
        takes_self = any(map(_is_self, node.args))
        match node.func:
            case ast.Attribute(value=owner, attr=name):
                is_own = _is_self(owner) or takes_self or ast.unparse(owner).startswith("super(")
                if is_own and callable(getattr(self._class, name, None)):
                    self.method(name)
                    return
                if name not in _READING_METHODS:
                    self._update(self._place(node.func))
            case ast.Name(id="super"):
                return
        if takes_self:
            self._update("self")

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._read(self._place(node))
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        self._read(self._place(node))

    def _branch(self, nodes: Iterable[ast.AST]) -> set[str]:
        """What is fresh after these, which may not run."""
        before = set(self._fresh)
        for node in nodes:
            self.visit(node)
        after, self._fresh = self._fresh, before
        return after

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name) and self._is_local(target.id):
            self._alias(target, value)
            return
        place, text = self._place(target), ast.unparse(target)
        if place == "top.data" or text.removesuffix("[...]").removesuffix("[:]") == place:
            self.changed.add(place)
            self._fresh.add(place)
        else:
            self._update(place)

    def _alias(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._aliases[target.id] = self._place(value)

    def _read(self, place: str) -> None:
        # A top's data is mostly read for its shape, or as a place to write to.
        if place and place != "top.data" and place not in self._fresh:
            self.inherited.add(place)

    def _update(self, place: str) -> None:
        if place and place not in self._fresh:
            self.changed.add(place)
            self.inherited.add(place)

    def _is_local(self, name: str) -> bool:
        code = self._stack[-1].__code__
        is_global = name in code.co_names and name in self._stack[-1].__globals__
        return not (is_global or name in code.co_freevars)

    def _place(self, node: ast.AST) -> str:
        """The attribute, global or top of which this is a part, if it is part of one."""
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                return "" if name == "xp" else f"self.{name}"
            case ast.Attribute(value=ast.Subscript(value=ast.Name(id="top")), attr="data"):
                return "top.data"
            case ast.Attribute(value=whole) | ast.Subscript(value=whole):
                return self._place(whole)
            case ast.Name(id=name) if self._is_local(name):
                return self._aliases.get(name, "")
            case ast.Name(id=name):
                is_module = isinstance(self._stack[-1].__globals__.get(name), ModuleType)
                return "" if is_module else name
        return ""


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"
