"""What each kind of stream means: when it is whole, how it fails, and what its readers can take.

Nothing here does I/O. See docs/formats.md.
"""

from midstream.formats._audience import Audience, audience_of, strip_for_google
from midstream.formats._intake import Intake
from midstream.formats._judge import STOPPED, Fault, Judge
from midstream.formats._kinds import PLAIN, Format, announced_format, expected_format, format_of
from midstream.formats.agents import a2a_format

__all__ = [
    "PLAIN",
    "STOPPED",
    "Audience",
    "Fault",
    "Format",
    "Intake",
    "Judge",
    "a2a_format",
    "announced_format",
    "audience_of",
    "expected_format",
    "format_of",
    "strip_for_google",
]
