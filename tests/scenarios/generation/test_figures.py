"""What operators see of a language model, and what they never do."""

import json
from contextlib import closing

import openai
import pytest

from tests.support.browser import WIDE, barriers, press
from tests.support.chats import CONTEXT
from tests.support.language import NAME, chat_spec
from tests.support.processes import OPERATOR, call
from tests.support.waiting import eventually

SECRET = "Quokka-7731"


@pytest.mark.slow
def test_figures_reach_the_report_and_no_text_leaves(fleet):
    client = fleet.site.client
    client.start_capture(NAME, rules={"random": 1})
    eventually(lambda: fleet.ask(SECRET) and "never kept" in json.dumps(client.capture(NAME)))
    before = fleet.ask(SECRET).usage
    with pytest.raises(openai.BadRequestError):
        fleet.ask(SECRET * CONTEXT)

    def row():
        return client.report(per_device_hour={"*": 1})[0]

    eventually(lambda: (row()["tokens"] or 0) >= before.completion_tokens)
    eventually(lambda: row()["cost_per_1000_tokens"])
    assert min(row()[it] for it in ("prompt_tokens", "first_token_ms", "tokens_per_second")) > 0
    stored = b"".join(it.read_bytes() for it in fleet.agent.folder.rglob("*") if it.is_file())
    assert SECRET not in fleet.site.stored_text() + fleet.agent.log + stored.decode("latin-1")


@pytest.mark.slow
def test_deploy_compares_it_and_the_dashboard_shows_its_tokens(own_fleet, browser):
    fleet, site = own_fleet, own_fleet.site
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    now = "--soak", "0s", "--min-samples", "0", "--wait"
    smaller = chat_spec(fleet.folder, "2")
    assert "context is 512" in call(OPERATOR, "deploy", smaller, *now, env=login, status=1).stderr
    spec = chat_spec(fleet.folder, "3", generation={"context": CONTEXT, "system": "Be brief."})
    assert "another system prompt" in call(OPERATOR, "deploy", spec, *now, env=login).stderr
    assert [fleet.ask().version, fleet.ask(max_tokens=2).version] == ["3", "3"]
    assert fleet.agent.infer(path=NAME).status_code == 400
    eventually(lambda: "50.0%" in call(OPERATOR, "report", env=login).stdout)
    with closing(browser.new_page(base_url=site.client.url, viewport=WIDE)) as page:
        page.goto("/login")
        page.fill("[name=token]", site.token)
        press(page, "Log in")
        page.wait_for_url("/")
        for path, words in (
            ("/devices/one", "Tokens a second"),
            (f"/releases/{NAME}/3", "16,384 tokens"),
        ):
            page.goto(path)
            assert (words in page.inner_text("main"), barriers(page)) == (True, [])
