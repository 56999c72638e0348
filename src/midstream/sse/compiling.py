"""What compiled modules need for mypyc's sake, without its package. This is never compiled.

A compiled class needs `serializable=True` to be copied or pickled, and
`allow_interpreted_subclasses=True` to be a base outside the compiled modules. A serializable
one must have no metaclass, such as that of `ABC`, or mypyc leaves out the call of its `__init__`.
"""

from collections.abc import Awaitable, Generator
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from mypy_extensions import mypyc_attr as mypyc_attr
else:

    def mypyc_attr(**options):
        return lambda cls: cls


class Wait:
    """How compiled code awaits a future or a pause.

    mypyc passes a cancellation on by a form of `throw` that warns from Python 3.12 on. Neither of
    the two needs to hear of it, so this gives an iterator that has no `throw`.
    """

    def __init__(self, awaitable: Awaitable[None]) -> None:
        self._awaitable = awaitable

    def __await__(self) -> Generator[Any, None, None]:
        return cast("Generator[Any, None, None]", chain(self._awaitable.__await__()))
