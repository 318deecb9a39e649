"""What every kind of step says of itself."""

from typing import Any, ClassVar

from ..sizes import Size

Filled = Any
"""A step in which each view has become a tensor, and each size an int."""


class Step:
    """A frozen dataclass. Its fields of type `Result` are written, and its other views are read.

    The struct of the same name in csrc/runtime/steps.h takes its fields by name.
    """

    by_rows: ClassVar[bool] = True
    """Whether any run of rows can be computed from the same run of its inputs' rows alone."""

    @property
    def skips_rows(self) -> bool:
        """Whether a mask decides which rows it computes, so that its sizes only bound its work."""
        return getattr(self, "wanted", None) is not None

    def check(self) -> None:
        """Raises ProgramError unless the views' shapes, types and strides fit each other."""
        raise NotImplementedError

    def bounds(self) -> dict[Size, str]:
        """What else must not be negative once a call's sizes are known, and the fault if it is."""
        return {}

    def compute(self: Filled) -> None:
        """The reference: writes the results with torch's own operators."""
        raise NotImplementedError

    def native_fields(self) -> dict[str, Any]:
        """What the native struct has besides the step's own fields."""
        return {}

    def multiplications(self) -> Size:
        return 0
