"""A chat in Django whose answers outlive their connections, and are saved. It is a whole project.

    cd examples/django_chat && python app.py    # makes the table
    gunicorn --workers 2 --threads 50 app:wsgi  # or: uvicorn app:asgi

    chat=http://127.0.0.1:8000/chats/$(uuidgen)
    curl -N $chat --json '{"prompt": "Where do rivers go?"}'
    curl -N $chat            # the running answer, from its start
    curl -X DELETE $chat     # Stop
    curl $chat/history

The model is named by MODEL, OPENAI_BASE_URL and OPENAI_API_KEY, and the store by STORE_URL.
Whoever knows a chat's id may use it: check your own login in both views.
"""

import json
import os

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import JsonResponse
from django.urls import path
from openai import OpenAI

from midstream.django import follow_topic, start_topic
from midstream.hub import SyncHub

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "chats.db"}},
    MIDDLEWARE=["django.middleware.gzip.GZipMiddleware"],
    ROOT_URLCONF=__name__,
)
wsgi, asgi = get_wsgi_application(), get_asgi_application()
hub = SyncHub(os.environ.get("STORE_URL", "sqlite:///streams.db"))
openai = OpenAI()


class Message(models.Model):
    chat = models.UUIDField(db_index=True)
    role = models.TextField()
    content = models.TextField()

    class Meta:
        app_label = "chat"


def messages_of(chat):
    return list(Message.objects.filter(chat=chat).order_by("id").values("role", "content"))


def conversation(request, chat):
    topic = hub.topic(f"chat:{chat}")
    if request.method != "POST":
        return follow_topic(request, topic)
    prompt, words = json.loads(request.body)["prompt"], []

    def answer():  # runs once, however often the request is repeated
        Message.objects.create(chat=chat, role="user", content=prompt)
        with openai.chat.completions.create(
            model=os.environ.get("MODEL", "gpt-4o-mini"), messages=messages_of(chat), stream=True
        ) as chunks:
            for chunk in chunks:
                yield chunk.to_dict()
                words.extend(choice.delta.content or "" for choice in chunk.choices)

    def save(status):  # also after Stop, with the words so far
        Message.objects.create(chat=chat, role="assistant", content="".join(words))

    return start_topic(request, topic, answer(), on_end=save)


def history(request, chat):
    return JsonResponse({"messages": messages_of(chat)})


urlpatterns = [path("chats/<uuid:chat>", conversation), path("chats/<uuid:chat>/history", history)]

if __name__ == "__main__":
    with connection.schema_editor() as editor:
        editor.create_model(Message)
