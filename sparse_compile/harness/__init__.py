"""The regression harness. These names are what a suite needs; none of them imports torch."""

from sparse_compile.harness.errors import Unsupported
from sparse_compile.harness.suite import Suite, Variant, Where, require
from sparse_compile.harness.workload import Workload, parse_dtype

__all__ = ["Suite", "Unsupported", "Variant", "Where", "Workload", "parse_dtype", "require"]
