"""The abstract value of each node, worked out only when somebody asks, by running its operators on meta tensors.

A run gives one sample. The operator's row then says how far other calls agree with it. A form that nothing proves
becomes an assumption about that node, which is guarded if an answer ever rests on it. That is the default, so an
operator that the table does not know can narrow a graph, but cannot make it wrong.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx.analysis.abstract import NUMBERS, AbstractValue, join
from astfx.analysis.execution import with_values
from astfx.analysis.operators import Form, Operator, kernels, result_types, row_of, row_of_function
from astfx.analysis.operators.kernels import MADE_UP, NoSample
from astfx.analysis.operators.row import FormRule, MetaCall
from astfx.analysis.sizes import is_size
from astfx.analysis.values import meta_tensors
from astfx.analysis.values.assumptions import Assumptions, aspects_of
from astfx.analysis.values.declarations import Declarations, OneOf
from astfx.ir import ops
from astfx.ir.nodes import calls, nodes_in
from astfx.torch_private import tracing

# Keywords that never decide the form of a result, whichever operator takes them.
_IDLE_KEYWORDS = frozenset("training is_causal device requires_grad inplace enable_gqa mode align_corners".split())
_LAYER = Operator("a layer", rank=Form.STATIC, length=Form.STATIC)  # its settings are fixed, and sizes decide no rank


def _form(column: Form | FormRule, call: MetaCall) -> Form:
    return column if isinstance(column, Form) else column(call)


def _is_float_power(call: MetaCall) -> bool:
    """Whether it is a power with a literal float for its exponent, as in `length ** 0.6`."""
    return calls(call.node, pow, operator.pow) and type(call.node.args[-1]) is float and type(call.result) is float


class Inference:
    def __init__(self, declared: Declarations, assumptions: Assumptions, ranks_change: bool) -> None:
        self._declared, self._assumptions = declared, assumptions
        self._ranks_change = ranks_change
        self._known: dict[fx.Node, AbstractValue | None] = {}
        self.observe: Callable[[fx.Node], Any] | None = None
        """Gives a node's real value in the example, for where meta tensors fail; None if it has none."""
        self.has_failed = False
        """Whether anything that was asked for has stayed unknown."""

    def of(self, argument: Argument) -> AbstractValue | None:
        """None if nothing is known. A graph may be deeper than Python's stack, so this keeps a stack of its own."""
        pending, known = list(nodes_in(argument)), self._known
        entered: set[fx.Node] = set()
        with tracing.without_torch_function():
            while pending:
                node = pending[-1]
                if node not in known and node not in entered:
                    entered.add(node)
                    pending += [each for each in self._declared.sources(node) if each not in entered]
                    continue
                pending.pop()
                if node not in known:  # a source that is still missing lies on a cycle, as a list's own item does
                    known[node] = self._infer(node)
            return self._assembled(argument)

    def _assembled(self, argument: Argument) -> AbstractValue | None:
        if isinstance(argument, fx.Node):
            return self._known.get(argument)
        parts = [self._known.get(node) for node in nodes_in(argument)]
        known = [each for each in parts if each is not None and not each.may_be_none and not each.length_varies]
        if len(known) < len(parts):
            return None
        return AbstractValue(
            self._samples(argument),
            any(each.rank_varies for each in known),
            is_guess=any(each.is_guess for each in known),
        )

    def _samples(self, argument: Argument) -> Any:
        return with_values(argument, lambda node: self._known[node].sample)  # type: ignore[union-attr]

    def _infer(self, node: fx.Node) -> AbstractValue | None:
        try:
            found = self._compute(node)
        except NoSample:
            found = None
        if found is None:
            self.has_failed = True
            found = self._observed(node)
        if found is not None and self._ranks_change and isinstance(found.sample, Tensor):
            return found._replace(rank_varies=True)
        return found

    def _observed(self, node: fx.Node) -> AbstractValue | None:
        try:
            sample = meta_tensors.sample_of(self.observe(node)) if self.observe else None
        except NoSample:
            return None
        if isinstance(sample, Tensor) or (isinstance(sample, tuple) and hasattr(sample, "_fields")):
            self._assumptions.add(node, f"the value {node.name}", **aspects_of(sample))
            return AbstractValue(sample, is_guess=not isinstance(sample, Tensor))
        if isinstance(sample, (tuple, list)):
            self._assumptions.add(node, f"the value {node.name}", **aspects_of(sample))
            return AbstractValue(sample, length_varies=True, is_guess=True)
        return None if sample is None else AbstractValue(sample, rank_varies=True, length_varies=True, is_guess=True)

    def _compute(self, node: fx.Node) -> AbstractValue | None:
        declared = self._declared
        if node in declared.unknown:
            return None
        if node in declared.objects:
            value = declared.objects[node]
            if isinstance(value, list):  # it may be changed at any time
                return None
            return AbstractValue(value if isinstance(value, nn.Module) else meta_tensors.sample_of(value))
        if (one_of := declared.options(node)) is not None:
            return self._of_options(one_of)
        if node in declared.items:
            item = join([self._assembled(each) for each in declared.items[node]])
            if item is None or item.may_be_none or item.length_varies:
                return None
            return AbstractValue([item.sample] * MADE_UP, item.rank_varies, length_varies=True, is_guess=True)
        return None if node.op == "placeholder" else self._of_call(node)

    def _of_options(self, one_of: OneOf) -> AbstractValue | None:
        options = list(one_of.options)
        if one_of.test is not None and (test := self.of(one_of.test)) is not None and test.sample is True:
            options.reverse()  # later operations are likeliest to accept the sizes of the example's own path
        return join([self._assembled(option) for option in options])

    def _of_call(self, node: fx.Node) -> AbstractValue | None:
        inputs = [known for known in map(self._known.get, node.all_input_nodes) if known is not None]
        layer = self._declared.layers.get(node)
        row = row_of(node) if layer is None else _LAYER
        if layer is None and node.target is ops.call:  # a `custom_op` has no name, so the graph holds it as a constant
            row = row_of_function(self._declared.objects.get(node.args[0]))  # type: ignore[arg-type]
        if len(inputs) < len(node.all_input_nodes) or self._has_open_setting(node, row):
            return None
        args, kwargs = self._samples(node.args), self._samples(node.kwargs)
        if layer is None:
            result = meta_tensors.run_operator(node, row, args, kwargs)
        else:
            result = meta_tensors.run_layer(layer, args if node.op == "call_module" else args[1:], kwargs)
        call = MetaCall(node, args, result, inputs)
        if isinstance(result, Tensor):
            return self._of_tensor(row, call)
        if isinstance(result, (tuple, list, range, str)):
            return self._of_sequence(row, call)
        return self._of_scalar(row, call)

    def _has_open_setting(self, node: fx.Node, row: Operator) -> bool:
        """Whether something like `keepdim` or `reduction`, which may decide the result's form, is a graph value."""
        if row.ignores_flags:
            return False
        given = nodes_in(node.args, [item for key, item in node.kwargs.items() if key not in _IDLE_KEYWORDS])
        found = {each: type(self._samples(each)) for each in given}
        is_open = any(kind in (bool, str) and each.op != "get_attr" for each, kind in found.items())
        return is_open and Tensor in found.values()

    def _assume(self, row: Operator, call: MetaCall, **more: Any) -> None:
        self._assumptions.add(call.node, f"the result of {row.name}()", **aspects_of(call.result), **more)

    def _rank(self, row: Operator, call: MetaCall) -> Form:
        """The row's form for the rank, weakened by what is not sure about the operands."""
        form = _form(row.rank, call)
        if form is Form.FIXED or form is Form.VARIABLE:
            return form
        for each in call.inputs:
            if each.rank_varies:
                # A number that is sometimes of another type hardly changes a rank, but it does change a sum's dtype.
                if type(each.sample) not in NUMBERS or row.result_rule is result_types.arithmetic:
                    return Form.VARIABLE
                form = Form.GUARDED
            if each.length_varies and isinstance(each.sample, (tuple, list, range)):
                are_sizes = not any(isinstance(item, Tensor) for item in each.sample)
                if are_sizes and row.name != "tensor" and isinstance(call.result, Tensor):
                    return Form.VARIABLE
                form = Form.GUARDED if are_sizes else form  # data that may be empty
            if each.is_guess:
                form = Form.GUARDED
        return form

    def _of_tensor(self, row: Operator, call: MetaCall) -> AbstractValue:
        form = self._rank(row, call)
        if form is Form.GUARDED:
            self._assume(row, call)
        return AbstractValue(call.result, rank_varies=form is Form.VARIABLE)

    def _of_sequence(self, row: Operator, call: MetaCall) -> AbstractValue:
        result, rank, length = call.result, self._rank(row, call), _form(row.length, call)
        is_shape = isinstance(result, torch.Size)
        rank_varies = any(each.rank_varies for each in call.inputs) or (rank is Form.VARIABLE and not is_shape)
        length_varies = (
            length is Form.VARIABLE
            or not isinstance(result, tuple)  # a list in the graph may be changed at any time
            or any(each.length_varies for each in call.inputs)
            or (rank_varies and is_shape)
        )
        if rank_varies and row.meta is kernels.sized_by_data:  # `nonzero` may give a tensor for each dimension
            length = Form.GUARDED
        if length is Form.GUARDED or row.meta is kernels.reading_data:  # `tolist` gives a number for a rank of 0
            self._assume(row, call, **({} if length_varies else {"length": len(result)}))
        if is_shape:  # its items are integers whatever the tensor is
            return AbstractValue(result, length_varies=length_varies)
        return AbstractValue(result, rank_varies, length_varies, is_guess=rank is Form.GUARDED)

    def _of_scalar(self, row: Operator, call: MetaCall) -> AbstractValue:
        """For a number, or any other value without a rank. The only question is whether its type may be another."""
        if row.reads is not None or row.result is type(call.result):
            return AbstractValue(call.result)
        is_mixed = calls(call.node, min, max, pow, operator.pow) and any(
            type(each.sample) is not type(call.result) for each in call.inputs
        )
        is_unsure = any(each.rank_varies or each.is_guess for each in call.inputs)
        if is_mixed and not is_unsure and _is_float_power(call):
            if not (call.node.args[1].is_integer() or is_size(call.node.args[0])):  # type: ignore[union-attr]
                self._assume(row, call)  # a fractional power of a negative number is complex
            return AbstractValue(call.result)
        varies = is_mixed or is_unsure
        if _form(row.rank, call) is not Form.STATIC:  # as the type of `item()` follows from a dtype that no guard holds
            self._assume(row, call)
        return AbstractValue(call.result, rank_varies=varies)
