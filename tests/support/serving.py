"""A server on a thread of the test's own process, and clients for it."""

import threading
import time
from contextlib import contextmanager

import httpx
import openai

from gemkiln.http import server
from gemkiln.http.access import Access
from gemkiln.http.site import build_site


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(appliance, page=None, **access):
    """Yields its address. The appliance is closed with it."""
    with appliance, server.listen("127.0.0.1", 0, None) as listener:
        served = server.Server(build_site(appliance, Access(**access), page), drain_seconds=0)
        thread = threading.Thread(target=served.run, args=[[listener]])
        thread.start()
        try:
            yield server.address(listener)
        finally:
            served.should_exit = True
            thread.join()


def plain_client(address):
    return httpx.Client(base_url=address, trust_env=False, timeout=60)


def openai_client(address, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0, http_client=direct)
