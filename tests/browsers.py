"""An offline Chromium, and the checks that every page must pass."""

import shutil

import pytest

from tests.sources import ROOT

PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
MIN_FONT_SIZE = 11
_AXE = ROOT / ".tools/axe/node_modules/axe-core/axe.min.js"
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-pings",
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_RUN_AXE = """async () => {
    const tags = ['wcag2a', 'wcag2aa', 'wcag21a', 'wcag21aa', 'wcag22aa'];
    const { violations, passes } = await axe.run({ runOnly: tags, resultTypes: ['violations'] });
    if (!passes.length) return ['no rule ran'];
    return violations.map(rule => `${rule.id}: ${rule.nodes[0].html.slice(0, 200)}`);
}"""
_LIST_LAYOUT_FAULTS = """minSize => {
    const faults = [], isVisible = element => element.checkVisibility();
    if (document.documentElement.scrollWidth > innerWidth) faults.push('the page scrolls sideways');
    for (const svg of [...document.querySelectorAll('svg')].filter(isVisible)) {
        const frame = svg.getBoundingClientRect(), scale = frame.width / svg.viewBox.baseVal.width;
        const texts = [...svg.querySelectorAll('text')].filter(text => text.textContent.trim());
        const boxes = texts.map(text => text.getBoundingClientRect());
        boxes.forEach((box, index) => {
            const report = fault => faults.push(`${fault}: ${texts[index].textContent}`);
            const size = scale * parseFloat(getComputedStyle(texts[index]).fontSize);
            if (size < minSize) report('small');
            if (box.left < frame.left - 1 || box.right > frame.right + 1) report('clipped');
            if (boxes.slice(0, index).some(other => box.left < other.right - 1
                && other.left < box.right - 1 && Math.abs(other.top - box.top) < 6))
                report('overlapping');
        });
    }
    for (const table of [...document.querySelectorAll('table')].filter(isVisible)) {
        const parent = table.parentElement;
        if (parent.scrollWidth > parent.clientWidth + 1)
            faults.push(`hidden columns: ${table.textContent.slice(0, 80)}`);
    }
    return faults;
}"""


def launch_chromium(driver):
    """Return Debian's Chromium under the Playwright `driver`, without telemetry or updates."""
    path = shutil.which("chromium") or pytest.fail("Chromium is not on PATH: run `make browser`.")
    return driver.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)


def list_wcag_violations(page):
    """Return the rules of WCAG 2.2 AA that axe-core finds `page` to break."""
    if not _AXE.exists():
        pytest.fail("axe-core is not installed: run `make browser`.")
    if not page.evaluate("() => 'axe' in window"):
        page.evaluate(f"() => {{ {_AXE.read_text()}\n }}")
    return page.evaluate(_RUN_AXE)


def list_layout_faults(page):
    """Return the small, clipped or overlapping texts of figures, and tables with hidden columns.

    `page` is measured on a desktop, and then on a phone, whose size it keeps.
    """
    faults = []
    for viewport in (DESKTOP, PHONE):
        page.set_viewport_size(viewport)
        found = page.evaluate(_LIST_LAYOUT_FAULTS, MIN_FONT_SIZE)
        faults += [f"{viewport['width']} px, {fault}" for fault in found]
    return faults
