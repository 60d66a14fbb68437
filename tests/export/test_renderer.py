import asyncio

from accelscope.export.formats import OPENMETRICS, TEXT
from accelscope.export.renderer import Renderer
from accelscope.model.metrics import Family, counter

VIEWS = counter("views_total", "Views that were taken.")


def rendered(*moments):
    """The counter in each (time, format) scrape of a store that counts its views."""
    now, views = 0.0, 0

    def families():
        nonlocal views
        views += 1
        return [Family(VIEWS, (((), views),))]

    async def scrape_all():
        nonlocal now
        renderer = Renderer(families, clock=lambda: now)
        bodies = []
        for now, form in moments:  # noqa: B007 - the clock reads it
            bodies.append((await renderer.render(form)).plain)
        return bodies

    marker = b"\naccelscope_views_total "
    return [float(body.split(marker)[1].split()[0]) for body in asyncio.run(scrape_all())]


def test_a_render_is_reused_for_at_most_a_second():
    assert rendered((0, TEXT), (0.99, TEXT), (1.0, TEXT)) == [1, 1, 2]


def test_a_scraper_that_changes_format_sees_no_counter_fall():
    assert rendered((0, TEXT), (0.5, OPENMETRICS), (0.6, TEXT), (1.1, OPENMETRICS)) == [1, 1, 1, 2]
