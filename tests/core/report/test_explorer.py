"""The report's explorer, in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

import haltwise
from browsing import chromium, opened
from traces import planted

MARKUP = "</script><img src=x onerror=alert(1)>"


def mean_steps(rows):
    return np.average(rows.steps, weights=rows.tokens)


@pytest.mark.slow
def test_ten_thousand_examples_are_filtered_sorted_and_opened_by_keyboard_on_a_phone(tmp_path):
    frame = planted(10_000, 4).replace({"class 4": MARKUP})
    frame = frame.assign(text=MARKUP, region=np.where((frame.example % 3 == 0) & (frame.segment == 1), MARKUP, ""))
    haltwise.compare(frame, tmp_path / "r.html", track=False)
    with chromium() as browser:
        page, noise = opened(browser, tmp_path / "r.html", 360)
        expect(count := page.locator("#explorer-count")).to_contain_text("10,000 of 10,000 examples")
        for name, value in (("class", MARKUP), ("answer", "0"), ("region", MARKUP)):
            page.select_option(f"#explorer-{name}", value)
        page.fill("#explorer-least", "3")
        depths = frame.groupby("example").apply(mean_steps)
        rows = frame[
            (frame.label == MARKUP) & ~frame.correct & (frame.example % 3 == 0) & (frame.example.map(depths) >= 3)
        ]
        expect(count).to_contain_text(f"{rows.example.nunique()} of 10,000 examples, at {mean_steps(rows):.2f} of 8")

        page.focus("#explorer-sort")
        page.keyboard.press("Tab")  # This trace has no scores, so the threshold's controls are passed over.
        page.keyboard.press("Enter")
        deepest = depths[rows.example.unique()].idxmax()
        expect(panel := page.locator("#explorer-example")).to_be_focused()
        assert panel.locator("h3").inner_text() == f"example {deepest}"
        assert panel.locator("sub").all_inner_texts() == frame[frame.example == deepest].steps.astype(str).tolist()
        assert panel.locator("td bdi").first.inner_text() == MARKUP
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.keyboard.press("Escape")
        expect(page.locator(f"#explorer-open-{deepest}")).to_be_focused()
        assert noise == []


@pytest.mark.slow
def test_a_moved_threshold_gives_the_models_own_depths_or_says_that_it_estimates(trained, tmp_path):
    text, speech = trained("text"), trained("speech")
    whole = haltwise.load(text.folder)
    whole.network.gates = "input"
    haltwise.compare([haltwise.trace(whole, text.data), speech.folder], tmp_path / "r.html", track=False)
    with chromium() as browser:
        page, noise = opened(browser, tmp_path / "r.html", 1280)
        page.check("#explorer-move")
        seen, count = set(), page.locator("#explorer-count")
        for place in (60, 95, 110, 190):
            page.fill("#explorer-threshold", str(place))
            steps = haltwise.evaluate(whole, text.data, threshold=1 / (1 + np.exp(8 - place / 10)))["mean_steps"]
            expect(count).to_contain_text(f"at {steps:.2f} of 3 steps")
            seen.add(steps)
        assert (len(seen) > 1, "exact" in count.inner_text()) == (True, True)
        page.locator("#explorer-rows button").first.click()
        answers = page.locator("#explorer-example li").all_inner_texts()
        assert (len(answers), set(answers) <= {"007", "NA", "猫"}) == (3, True)

        page.select_option("#explorer-source", "1")
        expect(count).to_contain_text("As traced")
        page.check("#explorer-move")
        expect(count).to_contain_text("This is an estimate")
        page.locator("#explorer-rows button").first.click()
        assert page.locator("#explorer-example canvas").count() == 1
        assert "speech" in page.locator("#explorer-example td > span bdi").all_inner_texts()
        assert noise == []
