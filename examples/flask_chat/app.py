"""A chat in Flask whose answers outlive their connections, on any number of workers.

    gunicorn --preload --workers 2 --threads 50 --chdir examples/flask_chat app:app

    chat=http://127.0.0.1:8000/chats/$(uuidgen)
    curl -N $chat --json '{"prompt": "Where do rivers go?"}'
    curl -N $chat            # the running answer, from its start
    curl -X DELETE $chat     # Stop

The model is named by MODEL, OPENAI_BASE_URL and OPENAI_API_KEY, and the store by STORE_URL.
Whoever knows a chat's id may use it: check your own login in both routes.
"""

import os

from flask import Flask, request
from openai import OpenAI

from midstream.flask import follow_topic, start_topic
from midstream.hub import SyncHub

app = Flask(__name__)
hub = SyncHub(os.environ.get("STORE_URL", "sqlite:///streams.db"))
openai = OpenAI()


def answer(prompt):
    with openai.chat.completions.create(
        model=os.environ.get("MODEL", "gpt-4o-mini"),
        messages=[{"role": "user", "content": prompt}],
        stream=True,
    ) as chunks:
        # From the model's own chunks the hub can tell an answer that was cut short.
        yield from (chunk.to_dict() for chunk in chunks)


@app.post("/chats/<uuid:chat>")
def ask(chat):
    return start_topic(request, hub.topic(f"chat:{chat}"), answer(request.json["prompt"]))


@app.route("/chats/<uuid:chat>", methods=["GET", "DELETE"])
def follow(chat):
    return follow_topic(request, hub.topic(f"chat:{chat}"))
