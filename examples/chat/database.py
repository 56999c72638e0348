"""The app's own SQLite file, which all its workers share."""

import asyncio
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(os.environ.get("CHAT_DATA", ".chat"))
FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)

_thread = ThreadPoolExecutor(1)
_connection = sqlite3.connect(FOLDER / "chat.db", isolation_level=None, check_same_thread=False)
_connection.row_factory = sqlite3.Row
_connection.executescript("""
    CREATE TABLE IF NOT EXISTS users (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE COLLATE NOCASE,
        salt BLOB NOT NULL,
        password_hash BLOB NOT NULL
    );
    CREATE TABLE IF NOT EXISTS sessions (
        token_hash BLOB PRIMARY KEY,
        user INTEGER NOT NULL REFERENCES users,
        expires_at REAL NOT NULL
    );
    CREATE TABLE IF NOT EXISTS turns (
        number INTEGER PRIMARY KEY,
        stream_id TEXT NOT NULL UNIQUE,
        user INTEGER NOT NULL REFERENCES users,
        chat TEXT NOT NULL,
        question TEXT NOT NULL,
        answer TEXT NOT NULL DEFAULT '',
        state TEXT NOT NULL DEFAULT 'running'  -- and then completed, cancelled or failed
    );
    CREATE INDEX IF NOT EXISTS turns_of_chat ON turns (user, chat);
""")


async def query(sql: str, *values: object) -> list[dict]:
    """Runs one statement, off the event loop, and returns its rows."""
    return await asyncio.get_running_loop().run_in_executor(
        _thread, lambda: [dict(row) for row in _connection.execute(sql, values)]
    )
