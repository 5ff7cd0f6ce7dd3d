workspace(name = "fedcomp")

load("//tools:python.bzl", "local_venv")

local_venv(
    name = "venv",
    project = "fedcomp",
)
