"""Where the wrappers and quantizers go."""

from collections.abc import Mapping

import keras

from tfquant.graph.annotation import Annotations
from tfquant.graph.graph import Graph, Node, Tensor, is_float, substitute
from tfquant.graph.record import quantizers_in
from tfquant.graph.roles import Roles, is_singled_out, right_operand_roles, roles_for
from tfquant.graph.sites import inner_sites, input_site, is_untrained, sites_of, untrained_nodes
from tfquant.graph.target import TARGETS
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.layers.fragment import Fragment
from tfquant.placement.constants import round_constant
from tfquant.placement.probabilities import mark_probabilities
from tfquant.placement.ranges import Extent, Range, Use, add_use, make_quantizers, starved_by_sharing
from tfquant.placement.recurrent import quantize_cells
from tfquant.placement.sparsity import keeps_zeros
from tfquant.placement.stretches import float_stretches
from tfquant.placement.ties import tie_states
from tfquant.recipe import Precision, Recipe, check_all_rules_match, resolve
from tfquant.registry import config_for, weights_of


def place_quantizers(graph: Graph, recipe: Recipe, extents: Mapping[Tensor, Extent] | None = None) -> None:
    """Turns a float graph into a quantized one, in place.

    `extents` are rough ranges of the tensors, which show where sharing one would starve a tensor. None means
    that there is no data, so that training has to find the ranges.
    """
    placer = _Placer(graph, recipe, extents or {})
    graph.rewrite(placer.place)
    tie_states(graph, recipe.states, placer.grids.rounders)
    make_quantizers(graph)
    mark_probabilities(graph)
    if recipe.rules and not placer.wrappers and not any(quantizers_in(node.layer) for node in graph.nodes):
        names = ", ".join(node.name for node in graph.nodes if node.layer.weights)
        consequence = f", so all weights stay float: {names}" if names else ""
        graph.note(graph.name, f"the recipe quantizes nothing in it{consequence}")


class _Placer:
    def __init__(self, graph: Graph, recipe: Recipe, extents: Mapping[Tensor, Extent]) -> None:
        self.graph, self.recipe, self.extents = graph, recipe, extents
        self.sites, self.target = sites_of(graph), TARGETS[recipe.target]
        inner = [each for node, site in self.sites.items() for each in inner_sites(node, site).values()]
        check_all_rules_match(recipe, [*self.sites.values(), *inner, *map(input_site, graph.flat_inputs)])
        self.untrained = untrained_nodes(graph) | {node for node in graph.nodes if self._liveness(node) is True}
        self.final = {tensor for tensor, readers in graph.consumers().items() if readers == [None]}
        self.fused = {after: node for node, after in graph.followers().items() if self.target.fuses(node, after)}
        self.roles = {node: roles_for(recipe, node, site) for node, site in self.sites.items()}
        unrounded = {node for node, roles in self.roles.items() if roles.get("activation", True) is None}
        self.floats = float_stretches(graph, self.target, set(filter(self._is_free, graph.nodes)), unrounded, extents)
        self.hosts = set(self.fused.values())

        self.grids = Annotations(graph)
        self.entries: dict[tuple[Tensor, Precision | None], Node] = {}
        self.origins = {x: ([x.name], resolve(recipe, input_site(x)).get("activation")) for x in graph.flat_inputs}
        named = {x for x in graph.flat_inputs if is_singled_out(recipe, input_site(x))}
        self.kept_float = {x for x in named if resolve(recipe, input_site(x)).get("activation", True) is None}
        self.insisted = named - self.kept_float
        # A slice of such an input takes its grid, so that the input has only one and can be an integer.
        read_whole = {x for node in graph.nodes if weights_of(node.layer) for x in node.operands}
        self.rounded_anyway = set() if self.target.has_float else read_whole.intersection(graph.flat_inputs)
        self.wrappers: dict[keras.Layer, QuantizeWrapper] = {}
        self.loops: dict[keras.Layer, keras.Layer] = {}

    def place(self, node: Node) -> list[Tensor]:
        config, producer = node.config, self.fused.get(node)
        site = self.sites[node] | self.sites[producer] if producer else self.sites[node]
        roles = quantize_cells(self.graph, self.recipe, node, site, self.roles[node], self.loops)
        output_roles = roles_for(self.recipe, producer, site) if producer else roles
        if config.output == "float":
            self._note_float(node, roles)
            kept = [role for role in roles if role.startswith("weight") or roles[role] is None]
            roles = output_roles = {role: roles[role] for role in kept}
        elif reason := self.floats.get(producer or node):
            self.graph.reasons.setdefault(node.name, f"stays float, since {reason}")
            roles = output_roles = {
                role: precision for role, precision in roles.items() if role != "activation" or not precision
            }

        roles = round_constant(node, roles)
        values = node.operands
        if not producer:
            right = right_operand_roles(self.recipe, node, site, roles)
            moved = {x: self._prepare_input(x, node, values, roles if x is values[0] else right) for x in values}
            node.args, node.kwargs = substitute((node.args, node.kwargs), moved)
            values = [moved[x] for x in values]
        self._wrap(node, roles, self.grids.rounders.get(values[0], [None])[0] if values else None)
        self.graph.nodes.append(node)

        results = []
        for y in node.outputs:
            self.origins[y] = ([*(producer.names if producer else []), *node.names], None)
            if is_float(y) and not producer:
                y = self._round_gradient(y, node, roles.get("gradient"), config.output == "same")
            results.append(y)
        if node in self.hosts:
            return results
        pairs = zip(node.outputs, results, strict=True)
        return [self._finish(node, old, y, values, output_roles) if is_float(y) else y for old, y in pairs]

    def _prepare_input(self, x: Tensor, node: Node, values: list[Tensor], roles: Roles) -> Tensor:
        """Makes one input of a layer what that layer needs."""
        current, wanted = self._range(x), roles.get("input")
        if wanted and node.config.output == "same":
            wanted = None
        if wanted and current and wanted.is_integer and current.precision.is_integer:
            current.request(wanted)
            return x
        # Integer work starts or resumes here. Moving values is no such work, unless it joins them with others.
        works = node.config.output != "same" or any(map(self._range, values)) or x in self.rounded_anyway
        resumes = works and not current and "input" not in roles and x not in self.kept_float
        names, preferred = self.origins[x]
        precision = wanted
        if not precision and resumes and roles.get("activation"):
            precision = preferred or roles["activation"]
        if not precision and resumes and x in self.insisted and self.roles[node].get("activation"):
            precision = preferred  # Although a float stretch begins here.
        if not precision:
            return x
        key = (x, None if precision.is_integer else precision)
        if key not in self.entries:
            range = Range(precision, trainable=node.layer.trainable)
            self.entries[key] = self._round(x, range, names, x).node
        if wanted:
            self.entries[key].layer.request(wanted)
        return self.entries[key].outputs[0]

    def _wrap(self, node: Node, roles: Roles, source: Node | None) -> None:
        weight, gradient = roles.get("weight"), roles.get("weight_gradient")
        node.is_untrained = node in self.untrained
        are_sparse = [keeps_zeros(each, self.recipe.keep_zeros) for each in weights_of(node.layer)]
        if not (node.norm or ((weight or gradient) and are_sparse) or any(are_sparse)):
            return
        if node.layer not in self.wrappers:
            node.layer.name = node.name
            self.wrappers[node.layer] = QuantizeWrapper(
                node.layer,
                weight,
                bias=roles.get("bias"),
                weight_gradient=gradient,
                norm=node.norm and node.norm.layer,
                live=self._liveness(node),
                keep_zeros=are_sparse,
                trainable=node.layer.trainable or bool(node.norm and node.norm.layer.trainable),
                name=node.name,
            )
        if node.norm:
            node.norm.layer.name = node.norm.name
        node.layer = wrapper = self.wrappers[node.layer]
        is_derived = wrapper.bias_precision and wrapper.bias_precision.scale == "derived"
        if is_derived and config_for(wrapper.layer).bias and source and source.layer.precision.is_integer:
            node.kwargs["input_scale"] = source.outputs[1]

    def _round_gradient(self, y: Tensor, node: Node, precision: Precision | None, only_moves: bool) -> Tensor:
        if precision is None or only_moves:
            return y
        quantizer = Quantizer(None, gradient=precision, sources=[node.names])
        rounded = self.graph.add(quantizer, y, of=node, part="gradient_quantizer")
        self.origins[rounded] = self.origins[y]
        return rounded

    def _finish(self, node: Node, original: Tensor, y: Tensor, values: list[Tensor], roles: Roles) -> Tensor:
        """Puts one output of a layer on its grid."""
        producer, precision = self.fused.get(node), roles.get("activation")
        kind = "own" if producer else node.config.output
        if precision is None and "activation" in roles:
            self.kept_float.add(y)
        if kind == "same" and len(values) == 1:
            return self._inherit(node, y)
        if precision is None:
            return y
        sources = list(filter(None, map(self._range, values)))
        if kind == "same" and len(sources) < max(len(values), 1):
            return y
        if kind == "same" and all(range.precision.format == precision.format for range in sources):
            if self._share(node, sources):
                return self._inherit(node, y)
            if original in self.final:
                self.graph.note_float(node.name, "stays float, since it comes last and its inputs' ranges differ")
                return y

        fixed = kind if isinstance(kind, tuple) else None
        range = Range(precision, fixed, (producer or node).layer.trainable)
        if kind == "shared" and sources and not sources[0].fixed:
            range = sources[0]
        use = self._round(y, range, self.origins[y][0], None if kind == "shared" else original)
        if producer and not node.layer.activity_regularizer:
            use.relu = node
        return use.node.outputs[0]

    def _share(self, node: Node, ranges: list[Range]) -> bool:
        """Joins the ranges of a concatenation's inputs, unless that would harm one of them."""
        ranges = list(dict.fromkeys(ranges))
        if len(ranges) > 1 and not self.target.ties_joins and (starved := starved_by_sharing(ranges)):
            self.graph.note(node.name, f"its inputs' ranges stay apart, since sharing one would starve {starved[0]}")
            return False
        if len({range.fixed for range in ranges}) > 1:
            return False
        for range in ranges[1:]:
            ranges[0].absorb(range)
        return True

    def _range(self, x: Tensor) -> Range | None:
        return self.grids.rounders[x][0].layer if x in self.grids.rounders else None

    def _inherit(self, node: Node, y: Tensor) -> Tensor:
        x = node.operands[0]
        self.grids.add(node)
        if x in self.kept_float:
            self.kept_float.add(y)
        self.origins[y] = (self.origins[y][0], self.origins[x][1])
        return y

    def _round(self, x: Tensor, range: Range, names: list[str], measured: Tensor | None) -> Use:
        use = add_use(self.graph, x, range, names, self.extents.get(measured))
        self.grids.add_rounder(use.node)
        self.origins[use.node.outputs[0]] = (names, None)
        return use

    def _is_free(self, node: Node) -> bool:
        """Whether the recipe gives the call integers only as it does to all. Emulated formats round everywhere."""
        precision, site = self.roles[node].get("activation"), self.sites[node]
        sites = [site, *inner_sites(node, site).values()]
        return bool(precision and precision.is_integer) and not any(is_singled_out(self.recipe, x) for x in sites)

    def _liveness(self, node: Node) -> bool | str:
        """The `live` option of the node's wrapper."""
        if node.norm is None or node.norm.kwargs.get("training") is False:
            return False
        if self.recipe.batch_norm != "auto":
            return self.recipe.batch_norm == "live"
        return True if node.norm.layer.trainable and is_untrained(node.norm.layer) else "auto"

    def _note_float(self, node: Node, roles: Roles) -> None:
        """Bare arithmetic between layers is expected to stay float, and needs no warning."""
        if node.layer.name in self.graph.reasons or not any(map(is_float, node.outputs)):
            return
        reason = f"stays float, since {node.config.reason}"
        has_matrix = any(variable.ndim > 1 for variable in node.layer.weights)
        if isinstance(node.layer, Fragment):
            self.graph.reasons[node.name] = reason
        elif any(roles.values()) or (has_matrix and not weights_of(node.layer)):
            self.graph.note_float(node.name, reason)
