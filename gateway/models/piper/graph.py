"""Cuts a voice's ONNX graph into an encoder and a chain of convolutional stages.

The cuts are found by the graph's structure, because the names of its nodes depend on the exporter's version.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import onnx
from onnx import NodeProto, TensorProto, helper

from gateway.models.piper.runtime import StageGraph, UnknownGraphError


class VitsGraph:
    """A Piper voice's ONNX graph, and the points at which it can be cut for streaming."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._nodes = list(model.graph.node)
        self._weights = {weight.name: weight for weight in model.graph.initializer}
        self._makers = {name: node for node in self._nodes for name in node.output}
        try:
            self._find_landmarks()
        except (ValueError, KeyError, IndexError, StopIteration) as error:
            raise UnknownGraphError from error

    def _find_landmarks(self) -> None:
        """Finds, by the graph's structure, the tensors at which it is cut and those that the stages also need."""
        (rounding,) = _of_type(self._nodes, "Ceil")
        duration_noise, prior_noise = _of_type(self._nodes, "RandomNormalLike")
        self._duration_noise = duration_noise.output[0]
        # The prior's noise is shaped like its mean, which is a transposed product of the alignment and half a split.
        product = self._makers[self._makers[prior_noise.input[0]].input[0]]
        mean, log_deviation = self._makers[self._makers[product.input[1]].input[0]].output
        prior = _of_type(self._after(prior_noise.output[0]), "Add")[0].output[0]

        synthesis = self._after(prior)
        couplings = [node.output[0] for node in _of_type(synthesis, "Concat")]
        upsamplers = [node.input[0] for node in _of_type(synthesis, "ConvTranspose")]
        self._cuts = [prior, *couplings, *upsamplers, _of_type(synthesis, "Tanh")[-1].output[0]]

        # Besides the prior, synthesis reads a mask as long as the durations' sum, and perhaps a speaker's embedding.
        read = {name for node in synthesis for name in node.input} - _outputs(synthesis) - {prior}
        (mask,) = read & _outputs(self._after(rounding.output[0]))
        self._side_inputs = {mask: "mask"}
        self._encoder_outputs = [rounding.output[0], mean, log_deviation]
        if any(given.name == "sid" for given in self._model.graph.input):
            speaker = _of_type(self._after("sid"), "Unsqueeze")[0].output[0]
            self._side_inputs[speaker] = "speaker"
            self._encoder_outputs.append(speaker)

    def encoder(self) -> bytes:
        """The encoder as an ONNX model.

        Takes the graph's inputs and "noise". Gives each id's frames, mean and log deviation, and any speaker.
        """
        nodes = self._between({self._duration_noise: "noise"}, self._encoder_outputs)
        inputs = [*self._model.graph.input, _floats("noise", [1, 2, "ids"])]
        return self._serialise(nodes, inputs, self._encoder_outputs)

    def stages(self) -> list[StageGraph]:
        return [self._stage(start, end) for start, end in pairwise(self._cuts)]

    def _stage(self, start: str, end: str) -> StageGraph:
        """The part of the graph between two tensors as a model of its own, with the context and work that it needs."""
        nodes = self._between({start: "signal", **self._side_inputs}, [end])
        # For each tensor that the signal reaches: its rate, and how far it sees, both relative to the signal.
        rates, reaches, multiplications = {"signal": 1}, {"signal": Fraction(0)}, 0
        for node in nodes:
            sources = [name for name in node.input if name in rates]
            rate = max((rates[name] for name in sources), default=0)
            reach = max((reaches[name] for name in sources), default=Fraction(0))
            if node.op_type in ("Conv", "ConvTranspose"):
                weight = self._weights[node.input[1]]
                settings = {setting.name: setting.ints for setting in node.attribute}
                multiplications += rate * math.prod(weight.dims)
                if sources:
                    rate *= settings["strides"][0]
                    span = (weight.dims[-1] - 1) * settings["dilations"][0]
                    reach += Fraction(span, 2 * rate)
                _make_planar(node, weight)
            if sources:
                rates.update(dict.fromkeys(node.output, rate))
                reaches.update(dict.fromkeys(node.output, reach))
        read = {name for node in nodes for name in node.input}
        shapes: dict[str, list[int | str]] = {
            "signal": [1, "channels", 1, "time"],
            "mask": [1, 1, 1, "time"],
            "speaker": [1, "features", 1, 1],
        }
        inputs = [_floats(name, shape) for name, shape in shapes.items() if name in read]
        return StageGraph(self._serialise(nodes, inputs, [end]), math.ceil(reaches[end]), rates[end], multiplications)

    def _after(self, name: str) -> list[NodeProto]:
        """The nodes that depend on a tensor, in the order they run."""
        reached, nodes = {name}, []
        for node in self._nodes:
            if not reached.isdisjoint(node.input):
                reached.update(node.output)
                nodes.append(node)
        return nodes

    def _between(self, inputs: dict[str, str], outputs: Sequence[str]) -> list[NodeProto]:
        """Copies of the nodes that make `outputs` from `inputs`, which are given new names."""
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(name for name in node.input if name not in inputs)
                copy = NodeProto()
                copy.CopyFrom(node)
                copy.input[:] = [inputs.get(name, name) for name in node.input]
                nodes.append(copy)
        return nodes[::-1]

    def _serialise(self, nodes: list[NodeProto], inputs: list[onnx.ValueInfoProto], outputs: Sequence[str]) -> bytes:
        """An ONNX model of those nodes, with only the weights that they read."""
        read = {name for node in nodes for name in node.input}
        weights = [weight for name, weight in self._weights.items() if name in read]
        graph = helper.make_graph(nodes, "part", inputs, [_floats(name, None) for name in outputs], weights)
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        return model.SerializeToString()


def _make_planar(convolution: NodeProto, weight: TensorProto) -> None:
    """Gives a convolution a height of one: onnxruntime has its fast kernels only for two dimensions."""
    if len(weight.dims) == 3:
        weight.dims.insert(2, 1)
    for setting in convolution.attribute:
        if setting.name == "pads":
            setting.ints[:] = [0, setting.ints[0], 0, setting.ints[1]]
        elif setting.name in ("dilations", "kernel_shape", "strides"):
            setting.ints.insert(0, 1)


def _of_type(nodes: Sequence[NodeProto], op_type: str) -> list[NodeProto]:
    return [node for node in nodes if node.op_type == op_type]


def _outputs(nodes: Sequence[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output}


def _floats(name: str, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    """Declares a float tensor as a graph's input or output."""
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
