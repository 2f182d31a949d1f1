"""The accelerators of SageMaker's instance types."""

import re

_ONE_GPU_UNLESS = {
    "g4dn": {"12xlarge": 4},
    "g5": {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8},
    "g6": {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8},
    "g6e": {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8},
    "g7e": {"12xlarge": 2, "24xlarge": 4, "48xlarge": 8},
    "p2": {"8xlarge": 8, "16xlarge": 16},
    "p3": {"8xlarge": 4, "16xlarge": 8},
    "p5": {"48xlarge": 8},
    "p6e-gb200": {"36xlarge": 4},
}


def gpus(instance_type: str) -> int:
    family, _, size = instance_type.removeprefix("ml.").partition(".")
    if family in _ONE_GPU_UNLESS:
        return _ONE_GPU_UNLESS[family].get(size, 1)
    # The other p families have only one size, with 8 GPUs.
    return 8 if re.match(r"p\d", family) else int(bool(re.match(r"gr?\d", family)))


def has_other_chips(instance_type: str) -> bool:
    return instance_type.startswith(("ml.inf", "ml.trn", "ml.dl"))
