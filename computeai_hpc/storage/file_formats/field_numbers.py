"""The field numbers of the protocol buffers that we read. Each class is named after its message in a .proto file."""

# These are from onnx.proto.


class OnnxModelProto:
    GRAPH = 7


class OnnxGraphProto:
    INITIALIZER = 5
    INPUT = 11
    OUTPUT = 12


class OnnxTensorProto:
    NAME = 8
    EXTERNAL_DATA = 13


class OnnxValueInfoProto:
    NAME = 1
    TYPE = 2


class OnnxTypeProto:
    TENSOR_TYPE = 1


class OnnxTensorType:
    ELEM_TYPE = 1
    SHAPE = 2


class OnnxTensorShapeProto:
    DIM = 1


class OnnxDimension:
    DIM_VALUE = 1


# These are from TensorFlow's saved_model.proto, meta_graph.proto and tensor_shape.proto.


class TfSavedModel:
    META_GRAPHS = 2


class TfMetaGraphDef:
    SIGNATURE_DEF = 5


class TfSignatureDef:
    INPUTS = 1
    OUTPUTS = 2


class TfTensorInfo:
    DTYPE = 2
    TENSOR_SHAPE = 3


class TfTensorShapeProto:
    DIM = 2


class TfDim:
    SIZE = 1


# These are from TensorFlow's example.proto and feature.proto. An Example is a SequenceExample with only a context.


class TfSequenceExample:
    CONTEXT = 1
    FEATURE_LISTS = 2


class TfFeatures:
    FEATURE = 1


class TfFeatureLists:
    FEATURE_LIST = 1


class TfFeatureList:
    FEATURE = 1


class TfFeature:
    BYTES_LIST = 1
    FLOAT_LIST = 2
    INT64_LIST = 3


class TfValueList:
    """Stands for BytesList, FloatList and Int64List."""

    VALUE = 1


# These are from TensorFlow's event.proto, summary.proto and tensor.proto.


class TfEvent:
    WALL_TIME = 1
    STEP = 2
    SUMMARY = 5


class TfSummary:
    VALUE = 1


class TfSummaryValue:
    TAG = 1
    SIMPLE_VALUE = 2
    TENSOR = 8


class TfTensorProto:
    DTYPE = 1
    TENSOR_CONTENT = 4
    FLOAT_VAL = 5
    DOUBLE_VAL = 6
