"""What `torch.jit.script` compiles in a graph's place: a plain module with native control flow."""

from __future__ import annotations

from torch import fx, nn

from astfx.analysis.annotations import Types
from astfx.ir.codegen import is_name
from astfx.ir.graph import holder_of
from astfx.ir.regions import Region
from astfx.ir.root import ROOT_ATTRIBUTE
from astfx.lowering.script_source import OTHER_ROOT, ScriptWriter
from astfx.passes.plain_tests import with_plain_tests
from astfx.torch_private import graphs, modules


def lower_for_script(module: fx.GraphModule) -> nn.Module:
    """A plain module that shares the graph's layers and tensors, and whose `forward` is the graph as source."""
    types = Types(module)
    plain = with_plain_tests(module, types)
    writer = ScriptWriter(plain, types if plain is module else Types(plain), module)
    source = writer.function()
    name = type(module).__name__ if is_name(type(module).__name__) else "GraphModule"
    forward = graphs.compile_function(source, {**writer.globals, "__name__": __name__})
    lowered: nn.Module = object.__new__(type(name, (nn.Module,), {"forward": forward, "__module__": __name__}))
    vars(lowered).update(vars(_only_state(module, writer.called, {})))
    if writer.other_root is not None:
        modules.children(lowered)[OTHER_ROOT] = _only_state(writer.other_root, writer.called, {})
    return lowered


def _only_state(module: nn.Module, called: set[nn.Module], made: dict[nn.Module, nn.Module]) -> nn.Module:
    """TorchScript compiles every child, so those that the graph never calls become plain holders of their tensors."""
    if module not in made:
        holder = made[module] = holder_of(module)
        vars(holder).pop(ROOT_ATTRIBUTE, None)
        if len(made) > 1:  # any but the root
            modules.keep_forward_hooks(holder, lambda hook: False)
        table = modules.children(holder)
        for name, child in list(table.items()):
            if isinstance(child, Region):
                del table[name]
            elif child is not None and child not in called:
                table[name] = _only_state(child, called, made)
    return made[module]
