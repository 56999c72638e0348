"""The Celery example, with times that a test can wait for."""

import os

from examples.celery_chat import app
from midstream.hub import SyncHub

app.hub = SyncHub(os.environ["STORE_URL"], heartbeat=0.2, lease=3)
app.hub.streams()  # so that the processes fork with the store open
web, celery = app.web, app.celery


@web.post("/impatient/<uuid:chat>")
def ask_impatiently(chat):
    app.START_WITHIN, usual = 0.3, app.START_WITHIN
    try:
        return app.ask(chat)
    finally:
        app.START_WITHIN = usual


@web.post("/deliver/<stream_id>")
def deliver(stream_id):
    return app.answer.delay(stream_id, "Again").id
