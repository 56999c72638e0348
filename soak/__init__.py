"""Many streams on two real servers under faults, and a checker of what their readers got."""
