"""Headless Chromium, which talks to nothing but the page that it is given."""

import os
import shutil
from contextlib import contextmanager

import pytest

from tests.service.cluster import until

ENTER, LEFT = "\ue007", "\ue012"

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --window-size=1280,900"
)


@contextmanager
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _FLAGS.split():
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def emulate(browser, width, height, scheme="light"):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


class Tab:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def find(self, selector):
        return until(lambda: self.browser.find_elements("css selector", selector))[0]

    def press(self, label):
        path = f"//*[self::a or self::button][normalize-space()='{label}']"
        until(lambda: self.browser.find_elements("xpath", path))[0].send_keys(ENTER)

    def await_text(self, text):
        until(lambda: text in " ".join(self.run("return document.body?.innerText ?? ''").split()))

    def log_in(self, url, token):
        self.browser.get(url)
        self.browser.switch_to.active_element.send_keys(token + ENTER)
        self.await_text("Log out")

    def errors(self):
        """Of scripts and of the content policy. A refused request is not one."""
        log = self.browser.get_log("browser")
        return [each for each in log if each["level"] == "SEVERE" and each["source"] != "network"]
