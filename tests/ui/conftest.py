from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.browser import Chat, chromium
from tests.support.serving import running

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """Any test fails if one of its tabs asks for an outside address, or a script breaks."""
    faults, served = [], []

    def note(request):
        if request.url.startswith((*served, "data:", "blob:")):
            return
        if request.is_navigation_request() and not request.frame.parent_frame:
            served.append("/".join(request.url.split("/")[:3]) + "/")
        else:
            faults.append(request.url)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.on("request", note)
        context.on("weberror", lambda error: faults.append(error.error))
        yield context.new_page()
    assert not faults


@pytest.fixture
def chatting(page, own_home):
    """Appliance -> a tab on its page."""
    with ExitStack() as stack:

        def start(appliance):
            address = stack.enter_context(running(appliance, with_page=True))
            stack.callback(lambda: [tab.close() for tab in page.context.pages])
            return Chat(page, address)

        yield start
