"""Django can be configured once in a process, so its tests share that and override the rest."""

from contextlib import contextmanager
from tempfile import TemporaryDirectory

import django
from django.conf import settings
from django.test import override_settings

_directory = TemporaryDirectory()


@contextmanager
def django_settings(**overrides):
    if not settings.configured:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{_directory.name}/site.db"}
        settings.configure(ALLOWED_HOSTS=["127.0.0.1"], DATABASES={"default": database})
        django.setup()
    with override_settings(**overrides):
        yield
