"""Saved conversations. A turn is a question and its answer, known by the answer's stream."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path

from .accounts import SignedIn
from .database import query


@dataclass
class Conversation:
    """One of the signed-in user's. The page makes its id up, and other users have their own."""

    id: Annotated[str, Path(pattern="^[A-Za-z0-9_-]{1,64}$")]
    session: SignedIn

    async def turns(self) -> list[dict]:
        return await query(
            "SELECT stream_id, question, answer, state FROM turns"
            " WHERE user = ? AND chat = ? ORDER BY number",
            self.session.user,
            self.id,
        )

    async def begin_turn(self, stream_id: str, question: str) -> None:
        await query(
            "INSERT INTO turns (stream_id, user, chat, question) VALUES (?, ?, ?, ?)",
            stream_id,
            self.session.user,
            self.id,
            question,
        )


Chat = Annotated[Conversation, Depends()]


async def end_turn(stream_id: str, answer: str, state: str) -> dict:
    """Saves the answer unless that has been done, and returns what is saved."""
    await query(
        "UPDATE turns SET answer = ?, state = ? WHERE stream_id = ? AND state = 'running'",
        answer,
        state,
        stream_id,
    )
    (saved,) = await query("SELECT answer, state FROM turns WHERE stream_id = ?", stream_id)
    return saved


async def chats_of(user: int) -> list[dict]:
    """Each conversation's id and title, the latest first."""
    return await query(
        "SELECT chat AS id, substr(question, 1, 80) AS title FROM turns JOIN ("
        "  SELECT min(number) AS first, max(number) AS last FROM turns WHERE user = ? GROUP BY chat"
        ") ON number = first ORDER BY last DESC",
        user,
    )
