"""A dispatch mode that takes each ATen operator apart until torch.onnx has a translation, and writes that."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch import Tensor

from astfx import structures
from astfx.lowering import spelling
from astfx.lowering.onnx.decompositions import DECOMPOSITIONS, complexes, iterative
from astfx.lowering.onnx.dtypes import rejected_dtype
from astfx.lowering.onnx.kernels import Kernels, tensors_in
from astfx.lowering.onnx.memory import Memory, View
from astfx.lowering.onnx.sizes import Size
from astfx.lowering.onnx.writer import Writer
from astfx.lowering.refusing import Refusal
from astfx.torch_private import translation
from astfx.torch_private.shape_env import expression_of
from astfx.torch_private.translation import Operator
from astfx.value import Value

aten = torch.ops.aten

_IDLE_AT_ONE_SHAPE = {aten.alias.default, aten.clone.default, aten.expand.default, aten.slice.Tensor, aten.view.default}
"""These change no number if the result has the shape of the input."""
_FIX = "write this line with other operations, or give a translation in custom_translation_table"


class Operators(translation.TorchDispatchMode):
    """Enter it inside the fake mode. `names` has the model's names for its tensors, by id."""

    def __init__(self, writer: Writer, names: Mapping[int, str]) -> None:
        super().__init__()
        self.memory = Memory(writer, names, self._recorded)
        self._writer, self._sizes, self._translator = writer, writer.sizes, writer.translator
        self._kernels = Kernels(writer, writer.sizes)
        self._rules: dict[str, Callable[..., Any]] = {
            "aten::_local_scalar_dense": self.item,
            "aten::scalar_tensor": self._scalar_tensor,
            "aten::lift_fresh": lambda tensor: self._recorded(tensor.clone),
            "aten::detach_": lambda tensor: tensor,
            "aten::squeeze": self._squeeze,
            "aten::squeeze.dim": self._squeeze,
            "aten::squeeze.dims": self._squeeze,
            "aten::_assert_async": self.check,
            "aten::_assert_async.msg": self.check,
            "aten::_assert_scalar": self.check,
            "aten::_assert_tensor_metadata": lambda *args, **kwargs: None,
        }
        looping = {name: functools.partial(each, self._repeat) for name, each in iterative.TABLE.items()}
        self._decompositions = DECOMPOSITIONS | looping

    def _recorded(self, function: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value:
        """torch switches the mode off while it handles an operator."""
        if translation.innermost_mode() is self:
            return function(*args, **kwargs)
        with self:
            return function(*args, **kwargs)

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Sequence[Value] = (), kwargs: Mapping[str, Value] | None = None
    ) -> Value:
        if op.namespace == "prim":  # it asks for a device or a layout
            return op(*args, **(kwargs or {}))
        args, kwargs = structures.map_leaves((args, kwargs or {}), self._fake)
        outer, self._sizes.in_kernel = self._sizes.in_kernel, True
        try:
            return self._dispatch(op, args, kwargs)
        finally:
            self._sizes.in_kernel = outer

    def _fake(self, leaf: Value) -> Value:
        if isinstance(leaf, torch.SymInt):
            return self._sizes.size(expression_of(leaf))
        return self.memory.twin(leaf) if isinstance(leaf, Tensor) else leaf

    def _dispatch(self, op: Operator, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
        if op not in self._translator.custom:
            if rule := self._rules.get(op.name()):
                return rule(*args, **kwargs)
            if own := self._decompositions.get(op.name()):
                if (result := self._recorded(own, *args, **kwargs)) is not NotImplemented:
                    return result
            if op.overloadpacket is aten.mean and not self._sizes.holds(has_any := _reduced_count(*args) > 0):
                result = self._as_torch_would(op, args, kwargs)  # onnxruntime gives 0, and 0 / 0 is NaN
                return self._recorded(lambda: result / spelling.as_tensor(has_any, result.dtype))
        return self._as_torch_would(op, args, kwargs)

    def _as_torch_would(self, op: Operator, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
        if translation.writes(op):
            if form := translation.functional_form(op):
                return self._write(*form, args, dict(kwargs))
        elif self._translation(op, args, kwargs):
            return self._translate(op, args, kwargs)
        on_pairs = complexes.UNTRANSLATED.get(op.name()) if _has_complex(args) else None
        for decomposition in filter(None, (on_pairs, self._translator.decomposition(op))):
            if (result := self._recorded(decomposition, *args, **kwargs)) is not NotImplemented:
                return result
        kind = " on complex numbers" * _has_complex(args)
        raise Refusal(f"the operator {op}{kind}, for which torch.onnx has no translation", _FIX)

    def _translation(self, op: Operator, *arguments: Value) -> Callable[..., Any] | None:
        return self._translator.translation(op, _has_complex(arguments))

    def _write(self, functional: Operator, out: str | None, args: Sequence[Value], kwargs: dict[str, Value]) -> Tensor:
        target = kwargs.pop(out) if out else args[0]
        new = self._recorded(lambda: functional(*args, **kwargs).to(target.dtype))
        if new.dim() != target.dim():
            raise Refusal("an `out=` argument that is resized", "use the function's result instead")
        for size, wanted in zip(new.shape, target.shape):
            self._sizes.assume(size == wanted)
        self.memory.write(target, new)
        return target

    def _translate(self, op: Operator, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
        results = structures.map_leaves(self._kernels.results(op, args, kwargs), self._own)
        view = View(op, args[0], tuple(args[1:]), kwargs) if op.is_view else None
        if op in _IDLE_AT_ONE_SHAPE and list(map(expression_of, results.shape)) == list(
            map(expression_of, args[0].shape)
        ):
            return self.memory.add(results, self.memory.read(args[0]), view)
        op, args, kwargs = self._promoted(op, args, kwargs)
        if (function := self._translation(op, args, kwargs)) is None:
            return self._dispatch(op, args, kwargs)
        wanted = list(results) if isinstance(results, (tuple, list)) else [results]
        is_double = any(each.dtype == torch.float64 for each in tensors_in(results))
        given = structures.map_leaves((args, kwargs), functools.partial(self._argument, is_double))
        try:
            found, nodes = self._translator.call(function, *given)
        except Exception as error:
            # Some translations put a size into an attribute. It is then the example's, under a check.
            if not any(isinstance(each, torch.SymInt) for each in structures.leaves((args, kwargs))):
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                raise Refusal(f"this call of the operator {op}, whose translation fails ({cause})", _FIX) from error
            fixed = structures.map_leaves(
                (args, kwargs), lambda leaf: int(leaf) if type(leaf) is torch.SymInt else leaf
            )
            return self._translate(op, *fixed)
        if misfit := rejected_dtype(nodes):
            return self._with_bools_as_ints(op, args, kwargs, wanted, misfit)
        self._writer.extend(nodes)
        if isinstance(results, (tuple, list)) and isinstance(found, ir.Value):
            found = [self._writer.add("SequenceAt", found, self._writer.constant(at)) for at in range(len(results))]
            nodes += [each.producer() for each in found]
        for tensor, value in zip(wanted, found if isinstance(found, Sequence) else [found]):
            if not isinstance(tensor, Tensor):
                raise Refusal(f"the operator {op}, which gives no tensor", "write this line with other operations")
            if all(type(size) is int for size in tensor.shape) and not tensor.numel() and not tensor.is_complex():
                # torch gives an empty tensor for a result that it does not compute, and a translation may give more.
                value = self._writer.constant(np.empty(tensor.shape), translation.onnx_dtype(tensor.dtype))
            if value is not None:
                value = value if value.producer() in nodes else self._writer.add("Identity", value)
                self.memory.add(tensor, self._writer.described(value, tensor), view)
        return results

    def _with_bools_as_ints(
        self, op: Operator, args: Sequence[Value], kwargs: Mapping[str, Value], like: list[Tensor], misfit: ir.DataType
    ) -> Value:
        """The results, which are `like` these, of a call whose translation gave an ONNX operator the wrong dtype."""
        if misfit != ir.DataType.BOOL or all(each.dtype != torch.bool for each in tensors_in(args)):
            raise Refusal(
                f"the operator {op} on {misfit.name.lower()} tensors", "convert them first, with float() or long()"
            )

        def widened(leaf: Value) -> Value:
            return self._recorded(leaf.long) if isinstance(leaf, Tensor) and leaf.dtype == torch.bool else leaf

        found, dtypes = self._dispatch(op, structures.map_leaves(args, widened), kwargs), (each.dtype for each in like)
        return structures.map_leaves(found, lambda result: self._recorded(result.to, next(dtypes)))

    def _repeat(self, count: Tensor, step: iterative.Step, first: Sequence[Tensor]) -> list[Tensor]:
        """A `Loop` for a decomposition. Its steps add no check, and change no shape."""

        def variables(like: Sequence[Tensor]) -> tuple[list[Tensor], list[ir.Value]]:
            tensors = [self._sizes.tensor(each.shape, each) for each in like]
            values = list(map(self._writer.value, tensors))
            return list(map(self.memory.add, tensors, values)), values

        truth = torch.scalar_tensor(True, dtype=torch.bool)
        start = list(map(self.memory.read, (count, truth, *first)))
        with self._writer.inside() as scope:
            (counter, going, *carried), inputs = variables([count, truth, *first])
            results = going, *step(counter, *carried)
            outputs = [self._writer.add("Identity", self.memory.read(each)) for each in results]
        outputs = list(map(self._writer.described, outputs, (truth, *first)))
        body = ir.Graph(inputs, outputs, nodes=scope.nodes, name=f"graph_of_{outputs[0].name}")
        last, values = variables(first)
        self._writer.add_node("Loop", start, values, body=body)
        return last

    def _own(self, result: Value) -> Value:
        """The result as a new tensor. Each size is a short formula in known ints, or a symbol read off its shape."""
        if not isinstance(result, Tensor):
            return result
        sizes = list(map(expression_of, result.shape))
        is_simple = [each.is_Atom or (self._writer.is_bound(each) and _is_short(each)) for each in sizes]
        if all(is_simple):
            return aten.alias(result) if result in self.memory else result
        known = self._writer.scope.known
        for each in (each for each, keeps in zip(sizes, is_simple) if not keeps and ("size", each) not in known):
            known["size", each] = self._sizes.fresh(
                self._sizes.hint(self._sizes.size(each)), self._sizes.env.least(each)
            )
        shape = [size if keeps else known["size", each] for size, each, keeps in zip(result.shape, sizes, is_simple)]
        return self._sizes.tensor(shape, result)

    def _promoted(
        self, op: Operator, args: Sequence[Value], kwargs: Mapping[str, Value]
    ) -> tuple[Operator, Sequence[Value], Mapping[str, Value]]:
        def promoted(argument: Value, dtype: torch.dtype | None) -> Value:
            if dtype is None or argument is None:
                return argument
            if isinstance(argument, (tuple, list)):
                return [promoted(each, dtype) for each in argument]
            if isinstance(argument, Tensor):
                return argument if argument.dtype == dtype else self._recorded(argument.to, dtype)
            is_alike = {bool: torch.bool, int: torch.int64, float: torch.float32}.get(type(argument)) == dtype
            return argument if is_alike else self._recorded(torch.scalar_tensor, argument, dtype=dtype)

        wanted = self._translator.promotion(op, args, kwargs)
        new_args = [promoted(each, wanted.args.get(position)) for position, each in enumerate(args)]
        new_kwargs = {name: promoted(each, wanted.kwargs.get(name)) for name, each in kwargs.items()}
        if len(tensors_in((new_args, new_kwargs))) > len(tensors_in((args, kwargs))):
            op = translation.overload_for(op, new_args, new_kwargs)
        return op, new_args, new_kwargs

    def _argument(self, is_double: bool, leaf: Value) -> Value:
        if isinstance(leaf, torch.SymFloat) and not is_double:
            leaf = self._scalar_tensor(leaf, dtype=torch.float32)
        if isinstance(leaf, Tensor):
            return self.memory.read(leaf)
        return self._writer.number(expression_of(leaf)) if isinstance(leaf, spelling.SYMBOLS) else leaf

    # Operators that are no matter of translation

    def item(self, tensor: Tensor, hint: int | None = None) -> Value:
        """A new symbol for the tensor's one element."""
        if tensor.is_complex():
            raise Refusal("a complex number outside a tensor", "leave it in its tensor")
        value = self.memory.read(self._recorded(tensor.view, ()) if tensor.dim() else tensor)
        if tensor.dtype == torch.bool:
            number: Value = self._sizes.env.create_unbacked_symbool()
            self._writer.bind(expression_of(number), value)
        else:
            number = self._sizes.world.real() if tensor.is_floating_point() else self._sizes.fresh(hint, least=None)
        (symbol,) = expression_of(number).free_symbols
        self._writer.bind(symbol, value)
        return number

    def _scalar_tensor(self, number: Value, dtype: torch.dtype | None = None, **options: Value) -> Tensor:
        """The translation takes every float through float32."""
        dtype = dtype or torch.get_default_dtype()
        tensor = torch.empty((), dtype=dtype, device=options.get("device"))
        onnx_dtype = translation.onnx_dtype(dtype.to_real())
        if isinstance(number, spelling.SYMBOLS):
            if dtype.is_complex:
                return self._recorded(lambda: spelling.as_tensor(number, dtype.to_real()).to(dtype))
            value = self._writer.add("Cast", self._writer.number(expression_of(number)), to=onnx_dtype)
        else:
            value = self._writer.constant([number.real, number.imag] if dtype.is_complex else number, onnx_dtype)
        return self.memory.add(tensor, self._writer.described(value, tensor))

    def _squeeze(self, tensor: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
        """A rank cannot depend on a size, so an axis goes if it does in the example, and a check holds it to that."""
        chosen = range(tensor.dim()) if dims is None or not tensor.dim() else [dims] if isinstance(dims, int) else dims
        result = tensor
        for axis in sorted({each % tensor.dim() for each in chosen}, reverse=True):
            size: Size = tensor.shape[axis]
            goes = self._sizes.holds(size == 1) or (not self._sizes.holds(size != 1) and self._sizes.hint(size) == 1)
            self._sizes.assume(size == 1 if goes else size != 1)
            result = self._translate(aten.squeeze.dim, (result, axis), {}) if goes else result
        return self._recorded(aten.alias, tensor) if result is tensor else result

    def check(self, test: Value, message: str = "an assertion of the model's") -> None:
        """Fail at run time unless the test, which may be a tensor, a symbol or a literal, is true."""
        self._writer.check_facts()
        if isinstance(test, Tensor):
            return self._writer.check(self.memory.read(self._recorded(spelling.flag, test)), message)
        fact = expression_of(test if isinstance(test, (bool, torch.SymBool)) else test != 0)
        if (known := self._sizes.env.known(fact)) is None:
            self._writer.check(self._writer.number(fact), message)
            self._sizes.know(fact)
        elif known is sympy.false:
            self._writer.check(None, message)


def _has_complex(arguments: Value) -> bool:
    return any(each.is_complex() for each in tensors_in(arguments))


def _reduced_count(tensor: Tensor, dims: Value = None, *rest: Value) -> Size:
    """How many elements go into each result of a reduction."""
    has_axes = isinstance(dims, (list, tuple)) and dims and tensor.dim()
    return math.prod(tensor.shape[dim] for dim in dims) if has_axes else tensor.numel()


@functools.lru_cache(1024)
def _is_short(size: sympy.Basic) -> bool:
    """sympy takes seconds over the formulas that a few layers of padding and pooling build up."""
    parts = list(sympy.preorder_traversal(size))
    roundings = {each for each in parts if not (each.is_Atom or each.is_Add or each.is_Mul or each.is_Pow)}
    return len(roundings) <= 1 and all(each.is_integer for each in parts)
