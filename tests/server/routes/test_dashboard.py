import shutil
from random import Random
from string import ascii_letters

from playwright.sync_api import expect, sync_playwright

from tests.server.hosts import post
from tests.tools import needs

HOSTILE = '<img src=x onerror="document.title=1"><b>bold</b>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def test_the_dashboard_shows_reuse_and_escapes_text(host, script):
    needs("chromium", chromium := shutil.which("chromium"))
    _, url = host(admin_keys=("admin",))
    document = "".join(Random(0).choices(ascii_letters, k=450))  # which has no look-alike records
    post(url, key="admin", prompt=document, max_tokens=1)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=60_000)
        page.goto(url)
        expect(page.locator("#problem")).to_contain_text("needs an admin key")
        page.get_by_label("Key").fill("admin")
        page.get_by_label("Prompt", exact=True).fill(f"{HOSTILE} {document}")
        script(HOSTILE)
        page.get_by_role("button", name="Send").click()

        expect(page.locator("#outcome")).to_contain_text("tokens reused, approximate")
        expect(page.locator("#answer")).to_have_text(HOSTILE)
        expect(page.locator("#coloured .new").first).to_contain_text(HOSTILE)
        expect(page.locator("#coloured")).to_contain_text(document)
        expect(page.locator("#recent tr")).to_have_count(2)
        expect(page.locator("#recent .moved")).to_have_count(1)
        expect(page.locator("#recent td:last-child")).to_have_text(["diverged", "never seen"])
        expect(page.locator("#hit-rate")).to_have_text("50%")
        assert (page.locator("img, b").count(), page.title(), errors) == (0, "KVBoost", [])
    assert all(each.startswith(url) for each in fetched)
