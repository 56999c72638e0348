"""mypyc's class options, without a dependency on its package. This module is never compiled.

A compiled class needs `serializable=True` to be copied or pickled, and
`allow_interpreted_subclasses=True` to be a base outside the compiled modules. A serializable
one must have no metaclass, such as that of `ABC`, or mypyc leaves out the call of its `__init__`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mypy_extensions import mypyc_attr as mypyc_attr
else:

    def mypyc_attr(**options):
        return lambda cls: cls
