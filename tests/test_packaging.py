"""What users install does the main job outside the checkout.

Nothing is compiled here. `make test BUILD=compiled` runs every test on a compiled install.
"""

import os
import subprocess
import sys
import venv
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import midstream
from midstream.llm import read
from tests.sse.builds import COMPILED_MODULES
from tests.support.environment import ROOT, program, unavailable
from tests.support.models import TEXT, WORDS, chat_frames
from tests.support.pieces import read_in_pieces
from tests.support.servers import free_port, running

MAIN_JOB = """
import asyncio
from midstream import a2a, asgi, hub, llm, sse

async def main():
    async def recording():
        for event in sse.decode(open("answer.sse", "rb")):
            yield event

    async with hub.Hub("sqlite:///streams.db") as log:
        reply = await log.reply(await log.start(recording()))
        stream = llm.aread(reply.body)
        async for _ in stream:
            pass
        print(ascii(stream.message.text))

asyncio.run(main())
"""


def environment(**variables):
    """Without a path to the checkout's own copy."""
    ours = ("PYTHONPATH", "MIDSTREAM_COMPILE")
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    return inherited | variables


def run(*command, cwd=None, check=True, **variables):
    env = environment(**variables)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def install(requirement, directory, **variables):
    """A new environment that holds `requirement`; returns its `bin`."""
    venv.create(directory / "env")
    python = directory / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--quiet", "--no-compile", requirement, **variables)
    (directory / "answer.sse").write_bytes(b"".join(chat_frames(WORDS)))
    return python.parent


def build_wheel(directory, *options, **variables):
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    run(*build, *options, "--outdir", directory, ROOT, **variables)
    (wheel,) = directory.glob("*.whl")
    return wheel


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def files_under(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(directory).as_posix() for path in paths}


def assert_is_plain(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert files_in(wheel) == files_under(ROOT / "src")


def test_without_a_compiler_the_wheel_is_plain_python(tmp_path):
    assert_is_plain(build_wheel(tmp_path, "--wheel", CC="no-such-compiler"))


def test_if_compiling_fails_the_wheel_is_plain_python(tmp_path):
    program("cc")
    tried = tmp_path / "tried"
    (tmp_path / "mypyc.py").write_text(f"open({str(tried)!r}, 'w').close(); raise SystemExit(1)")
    assert_is_plain(build_wheel(tmp_path, "--wheel", PYTHONPATH=str(tmp_path)))
    assert tried.exists()


@pytest.mark.skipif(os.environ.get("EXPECTED_BUILD") != "compiled", reason="needs BUILD=compiled")
def test_a_compiled_install_holds_the_source_and_its_libraries():
    target = Path(midstream.__file__).parents[1]
    libraries = {
        module.replace(".", "/") + EXTENSION_SUFFIXES[0]
        for module in ["midstream__mypyc", *COMPILED_MODULES]
    }
    installed = {name for name in files_under(target) if name.startswith("midstream")}
    installed = {name for name in installed if ".dist-info/" not in name}
    assert installed == files_under(ROOT / "src") | libraries
    assert not libraries & files_under(ROOT / "src")
    (metadata,) = target.glob("midstream-*.dist-info/WHEEL")
    assert "-any" not in metadata.read_text()


def test_the_wheel_from_the_sdist_works_without_extras(tmp_path):
    wheel = build_wheel(tmp_path, MIDSTREAM_COMPILE="0")
    assert_is_plain(wheel)

    bin = install(wheel, tmp_path)
    site_packages = next(tmp_path.glob("env/lib/*/site-packages"))
    installed = {path.name.partition("-")[0] for path in site_packages.glob("*.dist-info")}
    assert installed == {"midstream", "msgspec"}
    assert run(bin / "python", "-c", MAIN_JOB, cwd=tmp_path).stdout == ascii(TEXT) + "\n"

    command = run(bin / "midstream", "--help", check=False)
    assert (command.returncode, command.stderr.count("\n")) == (1, 1)
    assert "midstream[cli]" in command.stderr
    for code, extra in [
        ("import midstream.client", "client"),
        ("import midstream.hub; midstream.hub.Hub('redis://127.0.0.1')", "redis"),
    ]:
        assert f"midstream[{extra}]" in run(bin / "python", "-c", code, check=False).stderr


def test_an_install_from_git_serves_resumes_and_reads(tmp_path):
    program("git")
    if not (ROOT / ".git").exists():
        unavailable("this is not a git checkout")
    bin = install(f"midstream[cli] @ git+{ROOT.as_uri()}", tmp_path, MIDSTREAM_COMPILE="0")
    assert run(bin / "midstream", "--version").stdout.endswith(" (interpreted)\n")
    port = free_port()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    serve = [bin / "midstream", "serve", "--replay", "answer.sse", "--store", "sqlite:///s.db"]

    with running([*serve, "--port", port], port, cwd=tmp_path, env=environment()):
        events = read_in_pieces("POST", url, [100, 1000, 555])
        printed = run(bin / "midstream", "read", url, cwd=tmp_path).stdout

    stream = read(f"data: {event.data}\n\n".encode() for event in events)
    list(stream)
    assert stream.message.text == TEXT
    assert printed.rstrip("\n") == TEXT
