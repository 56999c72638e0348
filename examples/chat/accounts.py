"""Accounts with passwords, and sessions in a cookie. Put your own login in its place."""

import asyncio
import hashlib
import secrets
import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Cookie, Depends, HTTPException, Request, Response
from pydantic import BaseModel, StringConstraints

from .database import query

COOKIE = "chat_session"
SESSION_SECONDS = 30 * 24 * 3600

router = APIRouter()


class Credentials(BaseModel):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=40)]
    password: Annotated[str, StringConstraints(min_length=8, max_length=200)]


@dataclass
class Session:
    token_hash: bytes
    user: int
    name: str

    async def is_open(self) -> bool:
        return await find_session(self.token_hash) is not None


async def find_session(token_hash: bytes) -> Session | None:
    rows = await query(
        "SELECT token_hash, user, name FROM sessions JOIN users ON users.id = user"
        " WHERE token_hash = ? AND expires_at > ?",
        token_hash,
        time.time(),
    )
    return Session(**rows[0]) if rows else None


async def require_session(token: Annotated[str, Cookie(alias=COOKIE)] = "") -> Session:
    if session := await find_session(hash_token(token)):
        return session
    raise HTTPException(401, "Please sign in.")


SignedIn = Annotated[Session, Depends(require_session)]


@router.post("/users", status_code=204)
async def sign_up(credentials: Credentials, request: Request, response: Response):
    salt = secrets.token_bytes(16)
    users = await query(
        "INSERT OR IGNORE INTO users (name, salt, password_hash) VALUES (?, ?, ?) RETURNING id",
        credentials.name,
        salt,
        await hash_password(credentials.password, salt),
    )
    if not users:
        raise HTTPException(409, "That name is taken.")
    await open_session(users[0]["id"], request, response)


@router.post("/session", status_code=204)
async def sign_in(credentials: Credentials, request: Request, response: Response):
    for user in await query("SELECT * FROM users WHERE name = ?", credentials.name):
        password_hash = await hash_password(credentials.password, user["salt"])
        if secrets.compare_digest(password_hash, user["password_hash"]):
            return await open_session(user["id"], request, response)
    raise HTTPException(401, "The name or the password is wrong.")


@router.delete("/session", status_code=204)
async def sign_out(session: SignedIn, response: Response):
    await query("DELETE FROM sessions WHERE token_hash = ?", session.token_hash)
    response.delete_cookie(COOKIE)


async def open_session(user: int, request: Request, response: Response) -> None:
    token, now = secrets.token_urlsafe(), time.time()
    await query("DELETE FROM sessions WHERE expires_at <= ?", now)
    await query(
        "INSERT INTO sessions VALUES (?, ?, ?)", hash_token(token), user, now + SESSION_SECONDS
    )
    secure = request.url.scheme == "https"
    response.set_cookie(
        COOKIE, token, SESSION_SECONDS, secure=secure, httponly=True, samesite="strict"
    )


def hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


async def hash_password(password: str, salt: bytes) -> bytes:
    return await asyncio.to_thread(hashlib.scrypt, password.encode(), salt=salt, n=2**14, r=8, p=5)
