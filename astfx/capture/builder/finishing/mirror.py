"""The modules that a traced graph owns: containers with the model's names, around its own leaves and tensors.

For `Net(block=Block(linear=nn.Linear(4, 4)))` the graph gets a `Container` named `block`, which holds the model's
very `linear`. So `state_dict` has the same keys and the weights are shared, but a saved graph loads without the class
`Block`. Each container also has its own copy of the attributes that the graph assigns, which leaves the model's alone.
"""

from __future__ import annotations

from torch import Tensor, nn
from torch.jit import ScriptModule

from astfx import structures
from astfx.capture.builder.side_effects import attribute_state
from astfx.capture.state import objects
from astfx.capture.state.model import Model, qualified
from astfx.capture.state.provenance import reach
from astfx.capture.state.trace import Trace
from astfx.ir import tree
from astfx.ir.containers import OWN_BLOCKS, container_for
from astfx.ir.rebuilding import without_hooks
from astfx.torch_private import modules


def _is_kept_itself(trace: Trace, module: nn.Module) -> bool:
    """Whether the graph holds the model's own module, because a plain container could not do its job."""
    if id(module) in trace.model.whole or isinstance(module, ScriptModule) or modules.customises_state_dict(module):
        return True
    return not modules.children(module) and type(module).__module__.startswith("torch.")


def hooks_would_run_twice(trace: Trace) -> bool:
    """Whether a leaf whose hooks are in the graph lies inside a module that the graph holds as it is."""
    model = trace.model
    return bool(model.unhooked) and any(
        id(inner) in model.unhooked and inner is not module
        for module in model.modules.values()
        if _is_kept_itself(trace, module)
        for inner in module.modules()
    )


def _is_live(trace: Trace, value: object) -> bool:
    """Whether an attribute is a tensor, or leads to an object that the graph changes."""
    plan = trace.plan
    found: dict[int, object] = {}
    if (plan.shared or plan.state) and (structures.is_mutable(value) or id(value) in plan.shared):
        reach([value], found, trace.model.paths, {})
    return isinstance(value, Tensor) or any(key in found for key in (*plan.shared, *plan.state_names))


def _without_user_hooks(module: nn.Module) -> nn.Module:
    hooks = modules.forward_hooks_by_id(module)
    return without_hooks(module, frozenset(key for key, hook in hooks.items() if not objects.is_torchs(hook)))


def mirror(trace: Trace) -> nn.Module:
    """The root of the graph's module tree. A module that the model has under two names is one module there too."""
    model, made = trace.model, {}

    def container(module: nn.Module, is_whole: bool) -> nn.Module:
        twin = made[id(module)] = nn.Module() if module is model.root else container_for(module)
        own, wanted = vars(twin), trace.plan.state_names.get(id(module), ())
        for name, value in vars(module).items():
            if name not in modules.BOOKKEEPING and (is_whole or name in wanted or _is_live(trace, value)):
                own[name] = value
        own.update(attribute_state.class_defaults(trace, module))
        own["training"] = module.training
        modules.parameters(twin).update(modules.parameters(module))
        modules.buffers(twin).update(modules.buffers(module))
        modules.unsaved_buffers(twin).update(modules.unsaved_buffers(module))
        modules.children(twin).update(
            {name: child if is_whole else copy(child) for name, child in modules.children(module).items()}
        )
        return twin

    def copy(module: nn.Module | None) -> nn.Module | None:
        if module is None or id(module) in made:
            return made.get(id(module))
        if id(module) in model.unhooked:
            return made.setdefault(id(module), _without_user_hooks(module))
        return module if _is_kept_itself(trace, module) else container(module, False)

    root = container(model.root, id(model.root) in model.whole or modules.customises_state_dict(model.root))
    vars(root).pop("forward", None)  # one that was assigned to the model would hide the graph's
    if own := _own_blocks(model, root):
        vars(root)[OWN_BLOCKS] = own
    return root


def _own_blocks(model: Model, root: nn.Module) -> dict[str, int]:
    """What `OWN_BLOCKS` holds. A graph that is traced again hands on its own."""
    counts = {path: modules.count_call_hooks(block) for path, block in model.entered.items()}
    for prefix, part in model.modules.items():
        counts |= {qualified(prefix, path): count for path, count in vars(part).get(OWN_BLOCKS, {}).items()}
    return {path: count for path, count in counts.items() if tree.fetch(root, path) is tree.fetch(model.root, path)}


def view(root: nn.Module) -> nn.Module:
    """A module with the root's very tables, so that it always has the root's current children and tensors."""
    twin = nn.Module()
    vars(twin).update(
        {
            name: value
            for name, value in vars(root).items()
            if name in (*modules.TABLES, "training") or isinstance(value, Tensor)
        }
    )
    return twin
