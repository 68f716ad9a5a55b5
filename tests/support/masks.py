"""Maps values of CUDA_VISIBLE_DEVICES to the GPUs that torch then sees, out of three."""

NUMBERED = {
    **{mask: [] for mask in ("", "-1", "all", "none", "0,1,0", "0,9,0", "-", "+", "-x")},
    **{mask: [0] for mask in ("0,,1", "0,x,1", "0,GPU-ab", "0,-1,0", "0,9,1", "0,-")},
    **{mask: [1, 2] for mask in ("1gpu2,2ampere", " 1, +2", "01,2", "1,2")},
    "2,1": [2, 1],
    "0,2,-1,1": [0, 2],
}


def by_uuid(a, b):
    """Returns a table like NUMBERED for masks made of `a` and `b`, the UUIDs of GPUs 0 and 1."""
    return {
        f"{b},{a}": [1, 0],
        f"{a[:10]},{b[:10]}": [0, 1],
        f"{a},GPU-unknown,{b}": [0],
        f"{a},GPU-,{b}": [0],
        f"{a},{a[:10]}": [],
        f"{a}, {b}": [0],
        f"{a},1": [0],
        a.upper(): [],
    }
