"""A page whose answers are made by Celery workers. It waits while its job is queued.

    cd examples/celery_chat
    celery --app app:celery worker &
    gunicorn --preload --workers 2 --threads 50 app:web    # http://127.0.0.1:8000

The model is named by MODEL, OPENAI_BASE_URL and OPENAI_API_KEY, the broker by BROKER_URL, and the
store by STORE_URL. Whoever knows a chat's id may use it: check your own login in both routes.
"""

import os
from contextlib import suppress
from importlib.resources import files

from celery import Celery
from flask import Flask, request, send_file
from openai import OpenAI

from midstream import StreamEnded, StreamExists
from midstream.flask import follow_topic, queue_topic
from midstream.hub import SyncHub

START_WITHIN = 300  # seconds

web = Flask(__name__)
celery = Celery("chat", broker=os.environ.get("BROKER_URL", "redis://127.0.0.1"))
hub = SyncHub(os.environ.get("STORE_URL", "sqlite:///streams.db"))
openai = OpenAI()


@celery.task(name="answer", expires=START_WITHIN)
def answer(stream_id, prompt):
    with (
        # The job was delivered twice, came too late or was stopped. The readers have been told.
        suppress(StreamExists, StreamEnded),
        hub.writer(stream_id) as writer,
        openai.chat.completions.create(
            model=os.environ.get("MODEL", "gpt-4o-mini"),
            messages=[{"role": "user", "content": prompt}],
            stream=True,
        ) as chunks,
    ):
        for chunk in chunks:
            writer.send(chunk.to_dict())


@web.post("/chats/<uuid:chat>")
def ask(chat):
    prompt = request.json["prompt"]

    def enqueue(stream_id):
        answer.delay(stream_id, prompt)

    return queue_topic(request, hub.topic(f"chat:{chat}"), enqueue, timeout=START_WITHIN)


@web.route("/chats/<uuid:chat>", methods=["GET", "DELETE"])
def follow(chat):
    return follow_topic(request, hub.topic(f"chat:{chat}"))


@web.get("/")
def page():
    return send_file("index.html")


@web.get("/client.js")
def browser_client():
    return send_file(files("midstream") / "client/browser/client.js")
