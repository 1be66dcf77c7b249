"""Everything that the build needs from outside, with no download."""

def _python_headers(ctx):
    found = ctx.execute(["python3", ctx.path(Label("//:tools/header_dirs.py"))])
    if found.return_code != 0:
        fail("Put the project's Python environment first on the PATH. " + found.stderr)
    xla, cuda = found.stdout.splitlines()
    ctx.symlink(xla + "/xla/ffi/api", "xla/ffi/api")
    ctx.symlink(cuda + "/cuda.h", "cuda.h")
    ctx.file("BUILD", """
cc_library(
    name = "headers",
    hdrs = ["cuda.h"] + glob(["xla/ffi/api/*.h"]),
    includes = ["."],
    visibility = ["//visibility:public"],
)
""")

# XLA's FFI headers and cuda.h, from the Python environment on the PATH.
python_headers = repository_rule(_python_headers, environ = ["PATH", "CUDA_HOME"], local = True)

def _files(ctx):
    for path, content in ctx.attr.files.items():
        ctx.file(path, content)

files = repository_rule(_files, attrs = {"files": attr.string_dict()})

def _forward_to_native(name, package, rules):
    macros = ["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(rule) for rule in rules]
    files(name = name, files = {package + "/BUILD": "", package + "/defs.bzl": "\n".join(macros)})

def local_repositories():
    """Also replaces the rule sets that Bazel's own tools would fetch, but only use as aliases."""
    python_headers(name = "python_headers")
    _forward_to_native("rules_cc", "cc", [
        "cc_binary",
        "cc_import",
        "cc_library",
        "cc_proto_library",
        "cc_test",
        "cc_toolchain",
        "cc_toolchain_suite",
    ])
    _forward_to_native("rules_java", "java", [
        "java_binary",
        "java_import",
        "java_library",
        "java_runtime",
        "java_toolchain",
    ])
    _forward_to_native("rules_python", "python", ["py_binary", "py_library", "py_runtime", "py_test"])
    files(name = "remote_coverage_tools", files = {"BUILD": """
package(default_visibility = ["//visibility:public"])
filegroup(name = "coverage_report_generator")
filegroup(name = "lcov_merger")
"""})
