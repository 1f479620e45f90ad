"""Debian's headless Chromium, for pages on disk."""

import os
import shutil
from contextlib import contextmanager

from runtimes import needs

needs_chromium = needs(
    shutil.which("chromium") and shutil.which("chromedriver"), "needs chromium and chromium-driver"
)
_QUIET = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"


@contextmanager
def chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "no-first-run", *(f"disable-{x}" for x in _QUIET)]
    if os.geteuid() == 0:  # It will not start as root otherwise.
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        screen = {"width": 1280, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        driver.implicitly_wait(30)
        yield driver


def open_page(driver, path):
    """Gives the milliseconds until it was ready."""
    driver.get(path.absolute().as_uri())
    return int(driver.find_element("css selector", "body[data-ready]").get_attribute("data-ready"))
