"""A model's inputs and outputs, as people type them and as Triton names their types."""

import re

import msgspec

from computeai_hpc.errors import InputError

# A loader gets "string" as text, and "bytes" as they came.
TRITON_TYPES = {
    "bool": "BOOL", "bytes": "BYTES", "string": "BYTES", "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_SPELLINGS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "str": "string"}
_SPELLINGS |= {triton.lower(): name for name, triton in TRITON_TYPES.items()} | {name: name for name in TRITON_TYPES}


class Tensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: list[int]  # -1 where any size will do

    def __str__(self) -> str:
        return f"{self.name}:{self.dtype}:{','.join(map(str, self.shape))}"


def parse_tensors(texts: list[str], option: str) -> list[Tensor]:
    tensors = [_parse(text, option) for text in texts]
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise InputError(f"{option} names one tensor twice", fix="give each its own name")
    return tensors


def _parse(text: str, option: str) -> Tensor:
    title, example = f'{option} "{text}" is not a tensor', f"{option} x:float32:-1,3,224,224"
    parts = [part.strip() for part in text.rsplit(":", 2)]  # TensorFlow's names end in :0
    if len(parts) < 3 or not re.fullmatch(r"[\w./:-]{1,200}", parts[0]):
        raise InputError(title, "It is NAME:TYPE:SHAPE, with -1 for a size that varies.", example)
    dtype = _SPELLINGS.get(re.sub(r"^(type_|torch\.|np\.|tf\.)", "", parts[1].lower()))
    if dtype is None:
        raise InputError(title, f'There is no type "{parts[1]}". There are: {", ".join(TRITON_TYPES)}.', example)
    sizes = re.split(r"\s*[,x]\s*|\s+", re.sub(r"(?i)none|\?", "-1", parts[2]).strip("[]() ,"))
    if len(sizes) > 32 or not all(re.fullmatch(r"-1|[1-9][0-9]{0,9}", size) for size in sizes):
        raise InputError(title, "Each size of its shape is a number above zero, or -1 for any.", example)
    return Tensor(parts[0], dtype, list(map(int, sizes)))
