"""A chat whose answers survive cuts, reloads and closed tabs. docs/chat.md is its guide."""
