"""Every import path and name that the release gave its users is still there. The lists only ever grow."""

import importlib

import pytest

DOCUMENTED = {
    "astfx": """GuardError TraceError TraceWarning Tracer apply_pass eliminate_dead_code explain fallback graph_of
        mark_pure rewrite split_at_modules split_module symbolic_trace to_source trace trace_with_fallback wrap""",
    "astfx.ir": """checks codegen copying drawing effects graph lowering modes naming nodes ops portable regions replay
        root saving tree types""",
    "astfx.ir.checks": "check guard guard_argument",
    "astfx.ir.effects": "Effects aliases has_effect rules",
    "astfx.ir.graph": "Graph GraphModule",
    "astfx.ir.modes": "enter_mode exit_mode",
    "astfx.ir.ops": "call_module choose draw read_state rebuild write_state",
    "astfx.ir.regions": "Checkpoint If Switch Transform Try While all_graphs",
    "astfx.ir.root": "root_module",
    "astfx.passes": """LoweringError SplitError apply_pass eliminate_dead_code mark_pure split_at_modules split_module
        to_source""",
    "astfx.passes.drawing": "draw",
    "astfx.rewriting": "NotRewritable rewrite rewritten",
    "astfx.runtime": "v1",
}

# Saved graphs, generated source and rewritten files spell these, though the fixtures do not reach every one.
IN_STORED_FILES = {
    "astfx.ir.checks": """check_index check_key check_length check_not fail guard_distinct handler_for throw""",
    "astfx.ir.lowering.source": "local_objects",
    "astfx.ir.modes": "depth unwind",
    "astfx.ir.naming": "resolve",
    "astfx.ir.ops": """array_view call call_method_starred call_starred closure converted delete_state given_or
        has_state imported pick present refill sequence sorting_order text""",
    "astfx.ir.portable": "load_detail",
    "astfx.ir.root": "Root RootState root_model",
    "astfx.ir.saving": "NodeAt",
    "astfx.runtime.v1": """Frame all_of and_ any_of at attr binary bind bound callee captured chain comprehension
        display exception field generator has_keys holds if_else is_instance is_sequence item_from_end join keywords
        mapping method middle_items of or_ other_items over positional star starred traceable unary unpack unpacking
        when without""",
}


def paths(table):
    return [(module, name) for module, names in table.items() for name in names.split()]


@pytest.mark.parametrize(("module", "name"), paths(DOCUMENTED) + paths(IN_STORED_FILES))
def test_a_released_name_can_be_imported(module, name):
    scope = {}
    exec(f"from {module} import {name} as found", scope)
    assert callable(scope["found"]) or scope["found"] is importlib.import_module(f"{module}.{name}")
