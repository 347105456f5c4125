"""A rollout starts as it was planned and previewed, or not at all."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import NARROW, barriers, press, unfold
from tests.support.releases import MODEL, SIDE
from tests.support.workers import ThreadWorker


def test_a_start_is_refused_when_its_preview_no_longer_holds(site, page):
    site.enrol("one")
    site.publish("1")
    page.goto(f"/rollouts/preview?release={MODEL}:1&waves=1,50%")
    expect(page.get_by_text("1, then 50%, then the rest")).to_be_visible()
    site.enrol("two")
    press(page, "Start the rollout")
    expect(page.get_by_text("it would reach 2, not 1")).to_be_visible()
    assert site.client.rollouts() == []

    page.reload()
    expect(page.locator("#takers tbody th")).to_have_count(2)
    press(page, "Start the rollout")
    page.wait_for_url("/rollouts/1")
    page.goto(f"/rollouts/preview?release={MODEL}:1")
    expect(page.get_by_text("Rollout 1 is already taking this release to 2")).to_be_visible()


@pytest.mark.slow
def test_changing_the_plan_changes_nothing_unseen(site, page):
    site.enrol("one", {"site": "north"})
    site.client.save_group("north", {"site": "north"})
    site.publish("1", name="shapes")
    site.publish("1")
    page.goto(f"/rollouts/preview?release={MODEL}:1&group=north")
    site.client.withdraw(f"{MODEL}:1")
    site.client.delete_group("north")
    page.get_by_role("link", name="Change the plan").click()
    expect(page.locator("[name=release] :checked")).to_have_text(f"{MODEL}:1 (no longer available)")
    expect(page.locator("[name=group] :checked")).to_have_text("north (deleted)")

    page.select_option("[name=release]", "shapes:1")
    unfold(page, "Gates")
    page.fill("[name=latency]", "40%")
    press(page, "Preview")
    expect(page.get_by_role("alert").filter(has_text="40%")).to_contain_text("write 1.4")
    page.fill("[name=latency]", "1.4")
    press(page, "Preview")
    expect(page.get_by_text("There is no group 'north'")).to_be_visible()


@pytest.mark.slow
def test_the_list_finds_what_a_gate_rolled_back_and_shows_what_was_withdrawn(site, page):
    site.add(launch=ThreadWorker)
    site.deploy("1")
    site.steer(site.deploy("2"), "rollback")
    site.publish("3", fault="swapped")
    assert site.roll_out("3", roll_back=True)["state"] == "rolled-back"
    site.client.withdraw(f"{MODEL}:1")
    for state, versions in {"halted": "3", "rolled-back": "32", "withdrawn": "1"}.items():
        page.goto(f"/rollouts?state={state}")
        expect(page.locator("#list .name")).to_have_text([f"{MODEL}:{it}" for it in versions])
    page.goto("/rollouts/1")
    expect(page.locator("#why")).to_contain_text("The release is on 1 of its devices now")
    expect(page.locator("#causes")).to_contain_text("no earlier release")


@pytest.mark.slow
def test_a_refusal_gives_its_cause_and_offers_to_accept_no_more_than_that(site, visit):
    site.add(launch=ThreadWorker)
    site.deploy("1")
    site.publish("2", side=SIDE // 2, labels=("red", "green", "navy"))
    site.publish("3", side=SIDE // 2)
    (page := visit(viewport=NARROW)).goto(f"/rollouts/preview?release={MODEL}:2")
    refusal = page.locator("#refusal")
    expect(refusal).to_contain_text("blue")
    expect(refusal.get_by_role("link")).to_have_text("change the plan")
    expect(page.get_by_text(re.compile("Would get it|Who gets what"))).to_have_count(0)
    refusal.get_by_role("link").click()
    expect(page.get_by_label("If it breaks callers")).to_be_visible()

    page.goto(f"/rollouts/preview?release={MODEL}:3")
    expect(refusal).to_contain_text("Callers of /v2")
    assert barriers(page) == []
    refusal.get_by_role("link", name="accept the new size").click()
    press(page, "Start the rollout")
    page.wait_for_url("/rollouts/2")
    plan = site.client.rollout(2)["plan"]
    assert (plan["accept_size"], plan["accept_changes"]) == (True, False)
    expect(page.locator("#against-1 tr", has_text="Input size")).to_contain_text("Accepted")
    expect(page.locator("#against-1")).not_to_contain_text("only if")
    expect(page.locator("#against-1 h2")).to_contain_text("A device can still refuse it")
