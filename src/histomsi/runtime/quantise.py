"""int8 for convolutional networks, from activation statistics that were measured once and ship with them."""

from typing import Any

import numpy as np

from histomsi.arrays import Arrays
from histomsi.runtime.openvino_import import ov

ops = ov.opset13

HEADROOM = 1.15


def measure_activations(graph: Any, tiles: np.ndarray) -> Arrays:
    """The top of each ReLU's range, and the mean of each channel that enters a convolution, on these tiles."""
    tops = [ops.reduce_max(relu, [0, 1, 2, 3]) for relu in _nodes(graph, "Relu")]
    means = [ops.reduce_mean(convolution.input_value(0), [0, 2, 3]) for convolution in _inner_convolutions(graph)]
    taps = ov.Model(
        [ops.concat([ops.unsqueeze(top, 0) for top in tops], 0), ops.concat(means, 0)], graph.get_parameters()
    )
    compiled = ov.Core().compile_model(taps, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    tile_tops, tile_means = zip(*(compiled(tile[None]).to_tuple() for tile in tiles), strict=True)
    return Arrays({"tops": HEADROOM * np.percentile(tile_tops, 90, axis=0), "means": np.mean(tile_means, axis=0)})


def quantise(graph: Any, activations: Arrays) -> Any:
    """Mark activations and weights for int8."""
    graph = graph.clone()
    for relu, top in zip(_nodes(graph, "Relu"), activations["tops"], strict=True):
        _insert_after(relu, ops.fake_quantize, *(ops.constant(np.float32(end)) for end in (0, top, 0, top)), 256)
    remaining = activations["means"]
    for convolution in _inner_convolutions(graph):
        weights = convolution.input_value(1).get_node().get_data().astype(np.float32)
        means, remaining = np.split(remaining, [weights.shape[1]])
        step = np.maximum(np.abs(weights).max(axis=(1, 2, 3), keepdims=True), 1e-12) / 127
        integers = np.rint(weights / step)
        rounded = ops.multiply(ops.convert(ops.constant(integers.astype(np.int8)), "f32"), ops.constant(step))
        convolution.input(1).replace_source_output(rounded.output(0))
        # Rounded weights shift each channel's mean, and uncorrected that is most of int8's error.
        shift = (weights - integers * step).sum(axis=(2, 3)) @ means
        _insert_after(convolution, ops.add, ops.constant(shift.reshape(1, -1, 1, 1).astype(np.float32)))
    graph.validate_nodes_and_infer_types()
    return graph


def _nodes(graph: Any, kind: str) -> list[Any]:
    return [node for node in graph.get_ordered_ops() if node.get_type_name() == kind]


def _inner_convolutions(graph: Any) -> list[Any]:
    """All but the first, which sees pixels and stays in floating point."""
    return _nodes(graph, "Convolution")[1:]


def _insert_after(node: Any, operation: Any, *arguments: Any) -> None:
    consumers = node.output(0).get_target_inputs()
    inserted = operation(node, *arguments)
    for consumer in consumers:
        consumer.replace_source_output(inserted.output(0))
