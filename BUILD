load("//tools:python.bzl", "pytest_test", "python_library")

exports_files(["pyproject.toml"])

python_library(
    name = "root",
    srcs = ["fedcomp/__init__.py"],
)

[
    python_library(
        name = package,
        srcs = glob(["fedcomp/%s/**/*.py" % package]) + extra,
        data = glob(
            ["fedcomp/%s/**" % package],
            allow_empty = True,
            exclude = [
                "**/*.py",
                "**/*.pyc",
            ],
        ),
        deps = deps,
    )
    for package, deps, extra in [
        ("core", [":root"], []),
        ("local", [":core"], []),
        ("language", [":local"], []),
        ("crypto", [":local"], []),
        ("plans", [":crypto", ":language"], []),
        ("protocols", [":plans"], []),
        ("compiler", [":protocols"], []),
        ("wire", [":compiler"], []),
        ("expressions", [":core"], []),
        ("tables", [":expressions"], []),
        ("executors", [":tables", ":wire"], []),
        ("deployment", [":executors"], []),
        ("analytics", [":api"], []),
        ("circuits", [":api"], []),
        ("templates", [":api"], []),
        ("aggregators", [":templates"], []),
        ("learning", [":aggregators"], []),
        ("jobs", [":analytics", ":learning"], []),
        ("approval", [":jobs"], []),
        ("cli", [":approval", ":circuits"], ["fedcomp/__main__.py"]),
    ]
]

python_library(
    name = "api",
    srcs = [
        "fedcomp/api.py",
        "fedcomp/ir.py",
        "fedcomp/random.py",
    ],
    deps = [":deployment"],
)

# Helpers and fixtures, which any test may use. They bring in none of fedcomp.
python_library(
    name = "test_support",
    data = glob(
        [
            "README.md",
            "CHANGELOG.md",
            "LICENSE",
            "requirements.txt",
            "deploy/**",
            "docs/**",
            "examples/**",
            "tests/**",
        ],
        exclude = [
            "**/test_*.py",
            "**/*.pyc",
        ],
    ) + ["//tools:generate_protos.py"],
)

[
    pytest_test(
        name = folder.replace("/", "_") + "_test",
        size = size,
        timeout = "long",
        srcs = glob(["tests/%s/test_*.py" % folder]),
        # PostgreSQL will not run as root, and a sandbox has no other user.
        tags = ["no-sandbox"] if folder == "tables" else [],
        deps = deps + [":test_support"],
    )
    for folder, size, deps in [
        ("core", "small", [":core"]),
        ("local", "small", [":local"]),
        ("local/tensor", "small", [":api"]),
        ("local/federated", "medium", [":circuits"]),
        ("local/tensorflow", "medium", [":api"]),
        ("language", "small", [":api"]),
        ("crypto", "small", [":crypto"]),
        ("crypto/bfv", "medium", [":api"]),
        ("crypto/encoding", "small", [":crypto"]),
        ("crypto/separable", "medium", [":api"]),
        ("crypto/tfhe", "large", [":crypto"]),
        ("compiler", "medium", [":api"]),
        ("plans", "medium", [":api"]),
        ("protocols", "large", [":cli"]),
        ("conformance", "medium", [":api"]),
        ("wire", "medium", [":api"]),
        ("tables", "medium", [":analytics"]),
        ("executors", "medium", [":circuits"]),
        ("executors/dask", "medium", [":learning"]),
        ("deployment", "large", [":aggregators", ":cli"]),
        ("approval", "large", [":cli"]),
        ("jobs", "large", [":cli"]),
        ("aggregators", "medium", [":aggregators"]),
        ("circuits", "medium", [":circuits"]),
        ("analytics", "medium", [":cli"]),
        ("learning", "large", [":cli", ":learning"]),
        ("cli", "large", [":cli"]),
        ("project", "large", [":circuits", ":cli", ":learning"]),
    ]
]
