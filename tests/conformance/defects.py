"""Where fedcomp departs from TensorFlow Federated 0.87 on purpose."""


def gives(result):
    return {"result": result}


def refuses(stage, kind):
    return {"error": stage, "class": kind}


# Each case's defect in TFF, and the outcome that is required in its place.
DEFECTS = {
    "tf_equality_operator": ("== on a tensor is always False", gives(1)),
    "python_equality_on_traced_value": (
        "== on a traced value is always False",
        refuses("definition", "TypeError"),
    ),
    "struct_dict_keys_reordered": ("dict arguments are matched by position, not key", gives(7)),
    "struct_dict_keys_misspelt": ("dict keys are never checked", refuses("call", "TypeError")),
    "broadcast_without_client_argument": (
        "silently runs with zero clients",
        refuses("call", "ValueError"),
    ),
    "sum_int32_overflow": ("wraps silently", refuses("call", "OverflowError")),
    "mean_no_clients": ("silently gives NaN", refuses("call", "ValueError")),
    "mean_all_weights_zero": ("silently gives NaN", refuses("call", "ValueError")),
    "max_no_clients": ("silently gives the smallest int32", refuses("call", "ValueError")),
    "closure_over_outer_parameter": (
        "type-checks, then the runtime loses the name",
        gives([101, 102, 103]),
    ),
    "sequence_sum": ("type-checks, but the runtime lacks the intrinsic", gives(6)),
    "sequence_map": ("the runtime cannot return a mapped sequence", gives([0.5, 1.5])),
    "sequence_map_of_placed_value": (
        "the runtime cannot return a mapped sequence",
        gives([[1, 4], [9]]),
    ),
    "map_no_clients": ("an empty client list cannot be returned", gives([])),
    "tf_non_ascii_strings": ("a list of strings is encoded as ASCII", gives(["dich", "grüß"])),
    "struct_dataclass_result": ("dataclasses are refused", gives({"count": 3, "total": 7.0})),
    "argument_int_for_float": ("the Python int 1 is refused as a float32", gives(3.0)),
    "argument_float64_for_float32": ("numpy's default float dtype is refused", gives([2.0, 2.0])),
    "argument_array_as_client_list": ("an array with one row per client is refused", gives(6.0)),
}
