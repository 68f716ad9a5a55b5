"""Which formats of arithmetic this CPU has instructions for, according to its features."""

import hwcfg

# For each format, the features of which a CPU needs one.
FEATURES = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "int8": {"avx2", "asimddp"}}


def cannot_be_measured(probe_name):
    """Whether a report's probe is for a format that this CPU lacks."""
    dtype = probe_name.removeprefix("compute_").removesuffix("_all_cores")
    return dtype in FEATURES and FEATURES[dtype].isdisjoint(hwcfg.cpu().features)
