"""Work out which tool call a fragment in a Chat Completions chunk belongs to.

A fragment should have its call's index, and the first one an id and a name. Servers leave out,
repeat or make up each of the three, so where they disagree the arguments so far decide: a call
whose JSON is unfinished goes on, and one whose JSON is closed does not.
"""

from midstream.llm._calls import Calls, DraftCall
from midstream.llm._stencil import Sink
from midstream.llm.events import Events
from midstream.sse.compiling import mypyc_attr


@mypyc_attr(serializable=True)
class CallSorter:
    """Sorts the fragments of one choice's calls."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        # The key `None` holds the call last named, which is the one meant where there is no index.
        self._by_index: dict[int | None, DraftCall] = {}
        self._by_id: dict[tuple[int | None, str], DraftCall] = {}

    def read(
        self, index: int | None, call_id: str, name: str, arguments: str, events: Events
    ) -> DraftCall | None:
        """Add a fragment to its call, and return that; `None` if it is empty and has no call."""
        call = self._by_index.get(index)
        if call and call.name.size and not (call_id or name):
            call = self._calls.meant(call, arguments)
        elif call or call_id or name or arguments:
            call = self._place(index, call_id, name, arguments)
            if call.name.size:
                self._calls.announce(call, events)
        else:
            return None
        self._calls.extend(call, arguments, events)
        return call.standing()

    def sink_for(self, index: int | None) -> Sink | None:
        return self._calls.sink_for(self._by_index.get(index))

    def _place(self, index: int | None, call_id: str, name: str, arguments: str) -> DraftCall:
        if known := self._by_id.get((index, call_id)) or self._by_index.get(index):
            call = known.standing()
            if _starts_another(call, index, call_id, name, arguments):
                is_alike = bool(call.id) and not call_id and call.name.equals(name)
                call = self._calls.begin(call_id, name, like=call if is_alike else None)
        else:
            earlier = self._under_another_index(call_id, name, arguments)
            if earlier and arguments and (arguments.isspace() or earlier.arguments.wants_more()):
                # The index is not noted, since a later call may rightly have it.
                return earlier
            call = self._calls.begin(call_id, name, like=earlier)
        self._label(call, index, call_id, name)
        return call

    def _under_another_index(self, call_id: str, name: str, arguments: str) -> DraftCall | None:
        """The call that a fragment with a new index may continue or repeat all the same."""
        known = self._by_id.get((None, call_id)) or self._by_index.get(None)
        if known is None or not (arguments or name):
            return None
        call = known.standing()
        if not name:
            return call
        is_same = call_id == call.id if call_id else bool(call.id) or not _opens_object(arguments)
        return call if is_same and call.name.equals(name) and (arguments or call_id) else None

    def _label(self, call: DraftCall, index: int | None, call_id: str, name: str) -> None:
        call.id = call.id or call_id
        if call_id and call_id == call.id:
            self._by_id[index, call_id] = self._by_id[None, call_id] = call
        if name and not (call.name.size and call.arguments.size):
            # A name may come in pieces, or be sent again as it grows.
            if call.name.is_start_of(name):
                call.name.replace(name)
            else:
                call.name.add(name)
        self._by_index[index] = self._by_index[None] = call


def _starts_another(
    call: DraftCall, index: int | None, call_id: str, name: str, arguments: str
) -> bool:
    """Whether a fragment that has the index or the id of `call` is a new call all the same."""
    opens_object = _opens_object(arguments)
    if call_id and call.id and call_id != call.id:
        # A few servers make up a new id for every fragment, but those fragments have no name.
        is_new = not call.arguments.wants_more() if arguments else call.arguments.is_closed()
        return bool(name) or ((opens_object or not arguments) and is_new)
    if not name or not call.name.size:
        return False
    if not call.is_pending():
        return True
    unplaced = index is None and not call_id
    if not call.name.equals(name):
        return unplaced or bool(call.arguments.size)
    return (opens_object or (unplaced and not arguments)) and call.arguments.is_closed()


def _opens_object(arguments: str) -> bool:
    return arguments.lstrip().startswith("{")
