"""The environment variables that make Python, Node.js and the JVM describe their generated code."""

from collections.abc import Mapping

_PYTHON_MAP_VARIABLE, _PYTHON_JITDUMP_VARIABLE = "PYTHONPERFSUPPORT", "PYTHON_PERF_JIT_SUPPORT"
PYTHON_VARIABLES = (_PYTHON_MAP_VARIABLE, _PYTHON_JITDUMP_VARIABLE)
# The jitdump has lines and times. The map is unbuffered, so it survives a fatal signal.
_NODE_OPTIONS = ("--perf-prof", "--perf-basic-prof", "--interpreted-frames-native-stack")
_JAVA_OPTIONS = (
    "-XX:+IgnoreUnrecognizedVMOptions",  # Otherwise a JVM before 17 would not start.
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:+DumpPerfMapAtExit",
    "-XX:+PreserveFramePointer",
)


def build_runtime_variables(environment: Mapping[str, str], call_graph: str) -> dict[str, str]:
    """Return the variables to set on top of `environment`, for stacks by the method `call_graph`.

    Options go before the user's, since the last one wins.
    """
    uses_dwarf = call_graph.startswith("dwarf")
    node_options = [*_NODE_OPTIONS, *["--perf-prof-unwinding-info"] * uses_dwarf]
    variables = {
        name: " ".join([*options, environment.get(name, "")]).rstrip()
        for name, options in (("NODE_OPTIONS", node_options), ("JAVA_TOOL_OPTIONS", _JAVA_OPTIONS))
    }
    if not any(map(environment.get, PYTHON_VARIABLES)):
        variables[_PYTHON_JITDUMP_VARIABLE if uses_dwarf else _PYTHON_MAP_VARIABLE] = "1"
    return variables
