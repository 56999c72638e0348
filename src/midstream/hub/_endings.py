"""The ways a stream ends, in the words that its readers get."""

from msgspec.structs import replace

from midstream.formats import STOPPED, Fault
from midstream.stores.contract import Ending, Record, State

COMPLETED = Ending(State.COMPLETED)
CANCELLED = Ending(State.CANCELLED, "stream_cancelled", "The stream was cancelled.")
ABANDONED = Ending(State.CANCELLED, "stream_cancelled", "The stream was cancelled: nobody read it.")


def failure(message: str, *, cause: str = "", lapsed: bool = False) -> Ending:
    return Ending(State.FAILED, "stream_failed", message, cause, lapsed=lapsed)


SOURCE_FAILED = failure("The stream's source failed before it finished.")
TOO_LARGE = failure("An event of the stream is larger than the server's limit.")
SHUT_DOWN = failure("The stream's server shut down before it finished.")
WRITER_LOST = failure("The stream's writer stopped responding before it finished.", lapsed=True)
NEVER_STARTED = failure("The stream's writer did not start in time.", lapsed=True)
NOT_QUEUED = failure("The stream's job could not be queued.")
TAIL_LOST = failure("The store lost the stream's newest events.")
STORE_LOST = failure("The stream's writer could not write to the store.")

_RAISED = "the source raised"


def source_failed(cause: str | BaseException) -> Ending:
    # An exception's text may quote a prompt or a key, so only the log has it.
    if isinstance(cause, BaseException):
        cause = f"{_RAISED} {type(cause).__name__}"
    return replace(SOURCE_FAILED, cause=cause)


def was_cut(error: str | None, cause: str | None) -> bool:
    """Whether a status with these words is of a stream that stopped short, and reported nothing."""
    if cause is None or cause == error:
        return False
    is_unfinished = error == SOURCE_FAILED.message and not cause.startswith(_RAISED)
    return is_unfinished or cause.startswith(STOPPED)


def ending_for(fault: Fault | None) -> Ending:
    if fault is None:
        return COMPLETED
    return Ending(State.FAILED, fault.type, fault.message, fault.cause, fault.logged)


def ending_of_lapsed(record: Record, seq: int) -> Ending:
    """What a reader at `seq` writes when it finds that a stream's lease has run out."""
    if seq > record.next:
        return replace(TAIL_LOST, lapsed=True)
    return NEVER_STARTED if record.state is State.QUEUED else WRITER_LOST


def end_of(record: Record) -> int:
    """The seq after a stream's last event, counting an error event that has a seq."""
    ending = record.ending
    if ending is None or ending.state is State.COMPLETED or ending.logged or ending.lapsed:
        return record.next
    return record.next + 1
