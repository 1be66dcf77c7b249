# `make bazel` runs `bazel test //...` with the Python environment that it needs on the PATH.

package(default_visibility = ["//visibility:private"])

cc_library(
    name = "launcher_core",
    srcs = glob(
        ["ffi/launcher/*.cc"],
        exclude = ["ffi/launcher/handler.cc"],
    ),
    hdrs = glob(["ffi/launcher/*.h"]),
    includes = ["ffi/launcher"],
    linkopts = ["-ldl"],
    deps = ["@python_headers//:headers"],
)

# Named for its place in the package, where Python looks for it.
cc_binary(
    name = "jax_gpumem/_ffi/libgpumem_launcher.so",
    srcs = ["ffi/launcher/handler.cc"],
    linkshared = True,
    deps = [":launcher_core"],
)

py_library(
    name = "gpumem",
    srcs = glob(["jax_gpumem/**/*.py"]),
    data = [":jax_gpumem/_ffi/libgpumem_launcher.so"] + glob(["ffi/**/*.cuh"]),
    visibility = ["//visibility:public"],
)

cc_binary(
    name = "fake_driver.so",
    testonly = True,
    srcs = [
        "ffi/launcher/handler.cc",
        "tests/launcher/fake_driver.cc",
    ],
    linkshared = True,
    deps = [":launcher_core"],
)

[
    py_test(
        name = name,
        timeout = "long",
        srcs = ["tools/run_pytest.py"] + glob(["tests/**/*.py"]),
        args = paths,
        data = [
            "pyproject.toml",
            ":fake_driver.so",
        ] + glob([
            "tests/launcher/*.jax_export",
            "tests/library/**/*.cc",
            "tests/library/**/*.cu*",
            "tests/soak/*.cc",
        ]),
        env = {"FAKE_DRIVER_LIBRARY": "./fake_driver.so"},
        legacy_create_init = False,
        main = "tools/run_pytest.py",
        deps = [":gpumem"],
    )
    for name, paths in {
        "launcher_test": [
            "tests/launcher",
            "tests/test_import.py",
        ],
        "kernel_test": [
            "tests/gpu",
            "tests/library",
            "tests/test_compiled_kernel.py",
            "tests/test_compiled_programs.py",
        ],
        "ops_test": [
            "tests/test_ops.py",
        ],
    }.items()
]
