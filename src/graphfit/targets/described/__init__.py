"""Targets that have no runtime here. A file or a plugin says what they run, and estimates what it costs."""

from graphfit.targets.described.files import read_description
from graphfit.targets.described.op import Op
from graphfit.targets.described.schema import Description
from graphfit.targets.described.target import DescribedTarget

__all__ = ["DescribedTarget", "Description", "Op", "read_description"]
