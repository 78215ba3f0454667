"""A model's inputs and outputs, as people type them and as Triton names their types."""

import re

import msgspec

from computeai_hpc.errors import InputError

# A loader gets "string" as text, and "bytes" as they came.
TRITON_TYPES = {
    "bool": "BOOL", "bytes": "BYTES", "string": "BYTES",
    "bfloat16": "BF16", "float16": "FP16", "float32": "FP32", "float64": "FP64",
    "int8": "INT8", "int16": "INT16", "int32": "INT32", "int64": "INT64",
    "uint8": "UINT8", "uint16": "UINT16", "uint32": "UINT32", "uint64": "UINT64",
}  # fmt: skip
_SPELLINGS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "str": "string"}
_SPELLINGS |= {triton.lower(): name for name, triton in TRITON_TYPES.items()}
_SPELLINGS |= {name: name for name in TRITON_TYPES}
_MOST_DIMENSIONS = 32


class Tensor(msgspec.Struct, frozen=True):
    """One input or output of a model."""

    name: str
    dtype: str
    shape: list[int]  # A size is -1 where any size will do.

    def __str__(self) -> str:
        return f"{self.name}:{self.dtype}:{','.join(map(str, self.shape))}"


def parse_tensors(texts: list[str], option: str) -> list[Tensor]:
    """Read the NAME:TYPE:SHAPE texts that were given to an option."""
    tensors = [_parse_tensor(text, option) for text in texts]
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise InputError(f"{option} names one tensor twice", fix="give each tensor its own name")
    return tensors


def _parse_tensor(text: str, option: str) -> Tensor:
    title = f'{option} "{text}" is not a tensor'
    example = f"{option} x:float32:-1,3,224,224"
    parts = [part.strip() for part in text.rsplit(":", 2)]  # TensorFlow's names end in :0.
    if len(parts) < 3 or not re.fullmatch(r"[\w./:-]{1,200}", parts[0]):
        raise InputError(title, "A tensor is NAME:TYPE:SHAPE, with -1 for a size that varies.", example)
    name, typed_dtype, typed_shape = parts
    dtype = _SPELLINGS.get(re.sub(r"^(type_|torch\.|np\.|tf\.)", "", typed_dtype.lower()))
    if dtype is None:
        raise InputError(title, f'There is no type "{typed_dtype}". There are: {", ".join(TRITON_TYPES)}.', example)
    shape = _parse_shape(typed_shape)
    if shape is None:
        raise InputError(title, "Each size of its shape is a number above zero, or -1 for any.", example)
    return Tensor(name, dtype, shape)


def _parse_shape(text: str) -> list[int] | None:
    """Read a shape as the frameworks print it, such as (None, 3) or 1x28x28. Return None if it is no shape."""
    listed = re.sub(r"(?i)none|\?", "-1", text).strip("[]() ,")
    sizes = re.split(r"\s*[,x]\s*|\s+", listed)
    if len(sizes) > _MOST_DIMENSIONS or not all(re.fullmatch(r"-1|[1-9][0-9]{0,9}", size) for size in sizes):
        return None
    return list(map(int, sizes))
