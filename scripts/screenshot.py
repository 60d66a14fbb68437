"""Remakes docs/images/status-page.png from two minutes of the demo: python -m scripts.screenshot

It needs Chromium, and the test and components extras.
"""

import json

from tests.support.commands import http_get, running
from tests.support.needs import ROOT
from tests.support.waiting import wait_for
from tests.web.browser import chromium

PICTURE = ROOT / "docs/images/status-page.png"
WIDTH = 1400
COLUMNS = 57  # just short of two minutes, at which the heatmap would widen to three


def main() -> None:
    only_simulated = {"ACCELSCOPE_HOST_ENABLED": "false"}
    with running("--demo", env=only_simulated) as agent, chromium() as browser:
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, color_scheme="dark")
        page.goto(agent.url)

        def is_full() -> bool:
            answer = json.loads(http_get(f"{agent.url}/status/data")[1])
            return len(answer["power"]["columns"]) >= COLUMNS

        wait_for(is_full, seconds=300)
        end = page.locator("#profile").bounding_box()["y"]
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": end}
        page.screenshot(path=PICTURE, clip=clip, full_page=True)


if __name__ == "__main__":
    main()
