"""The stand-in for djl_python, which is on no package index."""

from ..container.partial import modules
from . import formats, ndlist
from .exchange import Input, Output, PairList
from .streaming import StreamingUtils

_CONTENT = {
    "inputs": {"Input": Input},
    "outputs": {"Output": Output},
    "pair_list": {"PairList": PairList},
    "np_util": {"from_nd_list": ndlist.from_nd_list, "to_nd_list": ndlist.to_nd_list},
    "encode_decode": {
        name: getattr(formats, name) for name in ("decode", "decode_csv", "encode", "encode_csv")
    },
    "streaming_utils": {"StreamingUtils": StreamingUtils},
}
MODULES = {
    "djl_python": {"Input": Input, "Output": Output, "PairList": PairList},
    **modules("djl_python", _CONTENT),
}
