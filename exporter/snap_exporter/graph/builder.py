"""An ONNX graph builder that tracks the numeric precision of its nodes."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from snap_agent.model.contract import NON_SATURATING_VERSION

# float32: the reference. int8: for CPUs. float16: the same int8 weights, for CUDA.
Route = Literal["float32", "int8", "float16"]
Value = str  # the name of a tensor in the graph

# ONNX Runtime 1.23 lacks CUDA kernels for later opsets, and would run those nodes on the CPU.
OPSET, IR_VERSION = 18, 10
PRODUCER = "snap-model"
RUNTIME_DOMAIN = "com.microsoft"
RUNTIME_OPERATORS = {"BiasGelu", "Gelu", "MatMulIntegerToFloat", "MultiHeadAttention", "QuickGelu"}


def declare_tensor(
    name: Value, shape: Sequence[int | str] | None = None, dtype: int = TensorProto.FLOAT
) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


@dataclass(frozen=True)
class GraphBuilder:
    """Collects nodes. Nested builders share the constants, so both routes share the weights."""

    route: Route
    float_parts: frozenset[str] = frozenset()
    nodes: list[NodeProto] = field(default_factory=list)
    constants: dict[Value, TensorProto] = field(default_factory=dict)
    parts: set[str] = field(default_factory=set)  # every part that could be quantized
    _serial: Iterator[int] = field(default_factory=count)

    def should_quantize(self, part: str) -> bool:
        self.parts.add(part)
        return self.route != "float32" and part not in self.float_parts

    def add_constant(self, value: ArrayLike) -> Value:
        """Add an initializer and return its name. Equal constants are shared."""
        array = np.asarray(value, order="C")
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
        name = f"c{digest.hexdigest()[:20]}"
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def add_node(self, op_type: str, *inputs: Value | ArrayLike, **attributes: Any) -> Value:
        """Add a node. Inputs that are not names become constants; "" skips an optional one."""
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: Value | ArrayLike, **attributes: Any
    ) -> list[Value]:
        names = [self._generate_name(op_type) for _ in range(output_count)]
        values = [
            operand if isinstance(operand, str) else self.add_constant(operand)
            for operand in inputs
        ]
        domain = RUNTIME_DOMAIN if op_type in RUNTIME_OPERATORS else None
        self.nodes.append(
            helper.make_node(op_type, values, names, names[0], domain=domain, **attributes)
        )
        return names

    def add_output(self, value: Value, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name], name))

    def build_model(
        self, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]
    ) -> ModelProto:
        model = helper.make_model(
            helper.make_graph(self.nodes, "snap", inputs, outputs),
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)],
            ir_version=IR_VERSION,
            producer_name=PRODUCER,
            model_version=NON_SATURATING_VERSION,
        )
        model.graph.initializer.extend(self.constants.values())
        return model

    def get_frame_count(self, x: Value) -> Value:
        """Return the size of axis 1 of `x`, as a scalar tensor."""
        return self.add_node("Squeeze", self.add_node("Shape", x, start=1, end=2), [0])

    def build_branch(
        self, route: Route, body: Callable[["GraphBuilder"], list[Value]]
    ) -> GraphProto:
        inner = replace(self, route=route, nodes=[])
        results = [declare_tensor(output) for output in body(inner)]
        return helper.make_graph(inner.nodes, route, [], results)

    def map_blocks(self, x: Value, body: Callable[["GraphBuilder", Value], Value]) -> Value:
        """Apply `body` to a batch; on the int8 route, to one block at a time.

        The early convolutions' tensors are large, and that keeps them in the CPU's cache.
        """
        if self.route != "int8":
            return body(self, x)
        block = self._generate_name("block")
        loop = self._build_subgraph(
            [block],
            lambda: [
                self.add_node("Squeeze", body(self, self.add_node("Unsqueeze", block, [0])), [0])
            ],
        )
        return self.add_node("Scan", x, body=loop, num_scan_inputs=1)

    def add_conditional(
        self,
        condition: Value,
        if_true: Callable[[], list[Value]],
        if_false: Callable[[], list[Value]],
    ) -> list[Value]:
        """Add an If node whose branches are the nodes added by `if_true` and `if_false`."""
        then_graph, else_graph = (self._build_subgraph([], body) for body in (if_true, if_false))
        return self.add_multi_output_node(
            "If", len(then_graph.output), condition, then_branch=then_graph, else_branch=else_graph
        )

    def _build_subgraph(self, inputs: list[Value], body: Callable[[], list[Value]]) -> GraphProto:
        """Move the nodes that `body` adds from this builder into a subgraph, and return it."""
        start = len(self.nodes)
        results = [declare_tensor(output) for output in body()]
        nodes = self.nodes[start:]
        del self.nodes[start:]
        return helper.make_graph(
            nodes, self._generate_name("graph"), [*map(declare_tensor, inputs)], results
        )

    def _generate_name(self, op_type: str) -> Value:
        return f"{op_type}_{next(self._serial)}"


class DryRunBuilder(GraphBuilder):
    """A builder that discards constants, for traversing an encoder without building it."""

    def add_constant(self, value: ArrayLike) -> Value:
        return "constant"
