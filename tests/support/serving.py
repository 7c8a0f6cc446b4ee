"""A server on a thread of the test's own process, and clients for it."""

import base64
import io
import json
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import httpx
import openai
from PIL import Image

from gemkiln.api.holder import ModelHolder
from gemkiln.paths import home
from gemkiln.server import listener as server
from gemkiln.server.access import Access
from gemkiln.server.site import build_site

KEY = "sesame"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(appliance, with_page=False, port=0, policy=None, **access):
    """Yields its address. The appliance is closed with it."""
    with ExitStack() as stack:
        host, page = stack.enter_context(closing(ModelHolder(appliance))), None
        listener = stack.enter_context(server.listen("127.0.0.1", port, None))
        if with_page:
            from gemkiln_ui.site import page_site

            page = stack.enter_context(page_site(host, home(), access.get("key")))
        served = server.Server(build_site(host, Access(**access), page, policy), drain_seconds=0)
        thread = threading.Thread(target=served.run, args=[[listener]])
        thread.start()
        try:
            yield server.address(listener)
        finally:
            served.should_exit = True
            thread.join()


def plain_client(address):
    return httpx.Client(base_url=address, trust_env=False, timeout=60)


@contextmanager
def sending(address, route, content, length=None):
    """A client that hangs up at the end of the block."""
    url = urlsplit(address)
    head = (
        f"POST {route} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {length or len(content)}"
    )
    with socket.create_connection((url.hostname, url.port), 60) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + content)
        yield connection


def openai_client(address, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0, http_client=direct)


def events_of(response):
    """The JSON of each server-sent event."""
    assert response.status_code == 200, response.text
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def png_base64(colour="red"):
    Image.new("RGB", (96, 96), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def png_url(colour="red"):
    return f"data:image/png;base64,{png_base64(colour)}"
