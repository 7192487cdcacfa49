"""The reader of each method of quantisation, by its `quant_method`."""

from typing import TypeAlias

import msgspec

from tercel.core.errors import LoadError
from tercel.loader.quantised.awq import Awq
from tercel.loader.quantised.compressed_tensors import CompressedTensors
from tercel.loader.quantised.fp8 import Fp8
from tercel.loader.quantised.gptq import Gptq
from tercel.loader.quantised.mxfp4 import Mxfp4
from tercel.models.settings import Settings

Method: TypeAlias = Awq | CompressedTensors | Fp8 | Gptq | Mxfp4

METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def configure(name: str, settings: Settings) -> Method:
    try:
        return msgspec.convert({_OLD_KEYS.get(key, key): value for key, value in settings.items()}, METHODS[name])
    except msgspec.ValidationError as error:
        raise LoadError(str(error)) from error
