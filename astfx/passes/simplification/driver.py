"""The walk over a graph and its regions, and the rounds of `simplify`."""

from __future__ import annotations

from torch import fx

from astfx.analysis.abstract import NUMBERS
from astfx.analysis.effects import Effects
from astfx.analysis.operators import NO_ROW, row_of
from astfx.ir import ops
from astfx.ir.guards import guards_in, is_guard, set_guards
from astfx.ir.nodes import PURE_FORMS, row_for
from astfx.ir.regions import If, Region, Switch, Try, While, region_of, result_position
from astfx.ir.tree import MISSING
from astfx.passes.dead_code import remove_unused
from astfx.passes.simplification import exceptions, guards, numpy_constants, regions, rules
from astfx.passes.simplification.editing import Editor, draft_of
from astfx.passes.simplification.facts import IMMUTABLE, LITERALS, Facts
from astfx.value import Value


def simplify(gm: fx.GraphModule) -> bool:
    """Remove redundant bookkeeping in place, in regions too, and recompile. Returns whether anything changed.

    The graph accepts the same calls and gives the same results. Operations on tensors stay, even if they are unused.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"simplify takes a GraphModule, not {type(gm).__name__}")
    has_changed = False
    while run_round(Simplifier(gm)):
        has_changed = True
    if has_changed:
        gm.recompile()
    return has_changed


def run_round(simplifier: Simplifier) -> bool:
    """Rewrite, and then remove what has become unused. That may leave an arm empty, for the next round to find."""
    editor = Editor(simplifier.root)
    simplifier.walk(editor)
    has_removed = remove_unused(simplifier.root, simplifier.removable)
    return editor.has_changed or has_removed


class Simplifier:
    """One walk over a module's graphs."""

    def __init__(self, root: fx.GraphModule) -> None:
        self.root = root
        self.facts = Facts(Effects(root))
        self.removable: set[fx.Node] = set()
        """The nodes that neither raise nor have an effect."""
        self._regions: set[Region] = set()

    def walk(self, editor: Editor) -> None:
        """Nodes that take the place of another are visited too, so a chain of decided branches goes in one walk."""
        node = next(iter(editor.graph.nodes))
        while node.op != "root":
            before = node.prev
            node = node.next if self.visit(node, editor) else before.next
        editor.has_changed |= guards.merge_guards(editor.module, self.lets_guards_pass, self.removable)

    def visit(self, node: fx.Node, editor: Editor) -> bool:
        """Returns whether the node is still there."""
        facts = self.facts
        if node.op == "placeholder":
            facts.offer(node)
            return True
        for each in node.all_input_nodes:
            # An arm that returns the test itself must not come to return True.
            if (value := facts.constant(each)) is not MISSING and not (
                node.op == "output" and each.op == "placeholder"
            ):
                editor.substitute(node, each, value)
        if node.op == "output":
            return True
        if region := region_of(node, editor.module):
            return self.visit_region(node, region, editor)
        if is_guard(node):
            return self.visit_guard(node, editor)
        if node.target is ops.call_module:
            editor.call_layer_by_name(node)
        elif (pure := row_for(node, PURE_FORMS)) and all(facts.type_of(each) in NUMBERS for each in node.args):
            editor.rewrite(node, pure, *node.args)
        if result_position(node) is not None and self._is_region(node.args[0], editor):
            self.removable.add(node)
            facts.offer(node)
            return True
        return self._operation(node, editor)

    def _is_region(self, source: object, editor: Editor) -> bool:
        return isinstance(source, fx.Node) and region_of(source, editor.module) is not None

    def _operation(self, node: fx.Node, editor: Editor) -> bool:
        facts = self.facts
        is_repeat = facts.add(node)
        computed = numpy_constants.evaluate(node, facts)
        if (value := computed if type(computed) in LITERALS else self.value_of(node, editor)) is not MISSING:
            if editor.replace(node, value):
                return False
            editor.define(node, value)
            facts.same(node, value)
        if value is not MISSING or computed is not MISSING or is_repeat or rules.cannot_raise(node, facts):
            self.removable.add(node)
        else:
            facts.note_effect(node)
            rules.learn_from(node, facts)
        facts.offer(node)
        return True

    def value_of(self, node: fx.Node, editor: Editor) -> Value:
        """What can take the node's place, or MISSING."""
        if (value := self.facts.constant(node)) is MISSING and row_of(node) is not NO_ROW:
            value = rules.replacement(node, self.facts)
        return self.facts.equal_node(node) if value is MISSING else value

    def lets_guards_pass(self, node: fx.Node) -> bool:
        """Whether a guard that comes after this node may run before it."""
        return not self.facts.effects.of(node)

    def visit_guard(self, node: fx.Node, editor: Editor) -> bool:
        before = guards_in(node)
        left = [needed for guard in before if (needed := guards.still_needed(guard, self.facts))]
        if not left:
            return not editor.replace(node, None)
        if [len(guard.kwargs) for guard in left] != [len(guard.kwargs) for guard in before]:
            set_guards(node, left)
            editor.has_changed = True
        return True

    def visit_region(self, call: fx.Node, region: Region, editor: Editor) -> bool:
        facts = self.facts
        if regions.flatten(call, region, facts, editor):
            return False
        if isinstance(region, While):  # an iteration sees what the last one wrote
            facts.note_effect(call)
        # What is removable depends on the caller, so a region with several callers is copied for each.
        is_shared = region in self._regions or not editor.is_only_caller(call)
        self._regions.add(region)
        start, ends, bodies = (facts.contents, facts.forms), [], {}
        for name, body in region.graphs().items():
            facts.contents, facts.forms = start
            with facts.in_region():
                regions.learn_arm(call, region, name, facts)
                bodies[name] = self._body(call, region, body, is_shared)
            ends.append((facts.contents, facts.forms))
        facts.join_epochs(start, ends)
        if isinstance(region, Try) and exceptions.catches_nothing(call, bodies["body"], facts, self.removable):
            editor.finish_call(call, (None, *editor.inline(call, bodies["body"], call.args)))
            return False
        if bodies != region.graphs():
            editor.set_region(call, region.with_graphs(bodies))
        regions.forward_results(call, region, list(bodies.values()), facts, editor)
        inner = (node for body in bodies.values() for node in body.graph.nodes)
        is_idle = all(node in self.removable or node.op in ("placeholder", "output") for node in inner)
        if is_idle and (isinstance(region, (Switch, Try)) or isinstance(region, If) and self._is_plain(call.args[0])):
            self.removable.add(call)
        return True

    def _is_plain(self, test: fx.node.Argument) -> bool:
        return self.facts.type_of(test) in IMMUTABLE

    def _body(self, call: fx.Node, region: Region, body: fx.GraphModule, is_shared: bool) -> fx.GraphModule:
        """The simplified graph. The work is done on a copy, since other modules may share the region."""
        facts, copies = self.facts, dict[fx.Node, fx.Node]()
        editor = Editor(draft_of(body, copies))
        facts.effects.enter(call, region.with_graphs(dict.fromkeys(region.graphs(), editor.module)))
        pairs = list(zip(editor.graph.find_nodes(op="placeholder"), call.args[region.leading :]))
        for placeholder, operand in pairs[region.varying :]:
            facts.same(placeholder, operand)
            value = facts.equal_node(placeholder) if isinstance(operand, fx.Node) else facts.constant(operand)
            facts.offer(placeholder)
            for user in list(placeholder.users) if value is not MISSING else ():
                editor.substitute(user, placeholder, value)
        self.walk(editor)
        if editor.has_changed or is_shared:
            editor.module.recompile()
            return editor.module
        for node, twin in copies.items():
            facts.types[node] = facts.types.of(twin)
            if twin in self.removable:
                self.removable.add(node)
        return body
