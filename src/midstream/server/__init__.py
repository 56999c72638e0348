"""What `midstream serve` runs: the relay or a replay, with health, metrics and the console.

The command is its interface. Nothing is imported here, so that reading its settings is quick.
"""
