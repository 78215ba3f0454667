"""A model whose answers are known."""

import numpy
from onnx import TensorProto, helper, numpy_helper

WEIGHTS = numpy.arange(12, dtype="float32").reshape(4, 3)


def linear_onnx(scale=1, batch="batch"):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, size]) for name, size in (("x", 4), ("y", 3))
    )
    weights = numpy_helper.from_array(WEIGHTS * scale, "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "linear", [x], [y], [weights])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
