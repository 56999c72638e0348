"""The ways a stream ends, in the words that its readers get."""

from midstream.stores.contract import Ending, State

COMPLETED = Ending(State.COMPLETED)
CANCELLED = Ending(State.CANCELLED, "stream_cancelled", "The stream was cancelled.")
ABANDONED = Ending(State.CANCELLED, "stream_cancelled", "The stream was cancelled: nobody read it.")


def failure(message: str) -> Ending:
    return Ending(State.FAILED, "stream_failed", message)


SOURCE_FAILED = failure("The stream's source failed before it finished.")
SHUT_DOWN = failure("The stream's server shut down before it finished.")
WRITER_LOST = failure("The stream's writer stopped responding before it finished.")
TAIL_LOST = failure("The store lost the stream's newest events.")
STORE_LOST = failure("The stream's writer could not write to the store.")
