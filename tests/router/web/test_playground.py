"""The playground in Chromium: over plain http, behind a path prefix, and opened by the server's bare address."""

import math
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from plait_router.generation import EngineFailed, Overloaded
from router.api.fake_engine import app_for, serve_app, wait_until
from router.web.scripted_site import HOST, ROOMY

CODE = 'def tag():\n    return "<b>" & 1'
MARKDOWN = f"""\
# Title

Some **bold** text and a [link][site].

3. three

4. four
   - nested

```python
{CODE}
```

| a | b |
|---|--:|
| 1<br>2 | `x` |

> quoted

[site]: https://{HOST}/
"""
LINES = "".join(f"Line {number}.\n\n" for number in range(60))


def test_a_chat_renders_markdown_folds_reasoning_shows_drafts_and_copies(chat, engine):
    assert chat.page.url.endswith("/team/llm/playground") and not chat.page.evaluate("isSecureContext")
    written = f"<think>\nLet me *see*.\n</think>\n\n{MARKDOWN}"
    engine.answer(written)
    chat.set({"System prompt": "Be brief.", "Temperature": "0.5"})
    chat.ask("<b>Hi</b>")

    assert chat.history() == [("system", "Be brief."), ("user", "<b>Hi</b>")]
    request = engine.generations[0].request
    assert request.temperature == 0.5
    expect(chat.questions).to_have_text(["<b>Hi</b>"])
    for selector in "h1", "strong", "ol[start='3'] ul", "td br", "td[align=right]", "blockquote", "a[href]":
        assert chat.answers.locator(selector).count() == 1, selector
    assert chat.answers.locator(".hljs-keyword").all_text_contents() == ["def", "return"]
    assert "monospace" in chat.answers.locator("pre code").evaluate("code => getComputedStyle(code).fontFamily")
    expect(chat.page.get_by_text("Let me")).to_be_hidden()
    chat.page.locator("summary").click()
    expect(chat.page.locator(".thought em")).to_have_text("see")

    chat.button("Copy the code").click()
    assert chat.pasted() == CODE
    chat.button("Copy the answer").click()
    assert chat.pasted().strip() == MARKDOWN.strip()

    tokens = len(engine.script)
    steps = math.ceil(tokens / engine.tokens_per_step)
    expect(chat.page.locator("#context")).to_have_text(f"Context: {len(request.prompt) + tokens} of 100,000 tokens")
    expect(chat.page.locator(".figures")).to_contain_text(f"{tokens / steps:.2f} tokens a step")
    chat.button("Drafts").click()
    assert chat.page.locator(".tokens").text_content() == written
    assert chat.page.locator(".tokens .drafted").count() == tokens - steps


def test_edits_and_regenerations_become_versions_that_outlast_a_reload(chat, engine):
    chat.ask("One")
    assert engine.generations[0].request.temperature == 1  # the server's default, so that Regenerate can differ
    chat.ask("Two")
    engine.answer("Again.")
    chat.button("Regenerate").click()
    expect(chat.answers).to_have_text(["Hello.", "Again."])
    assert chat.history() == [("user", "One"), ("assistant", "Hello."), ("user", "Two")]

    chat.page.get_by_role("button", name="Edit").first.click()
    chat.page.get_by_label("Edit the question").fill("Uno")
    chat.page.keyboard.press("Enter")
    chat.wait()
    assert chat.history() == [("user", "Uno")]

    chat.page.reload()
    expect(chat.questions).to_have_text(["Uno"])
    chat.button("Previous version").press("Enter")
    expect(chat.answers).to_have_text(["Hello.", "Again."])
    expect(chat.page.get_by_role("button", name="Next version").first).to_be_focused()

    chat.button("New chat").click()
    chat.ask("Other")
    expect(chat.titles).to_have_text(["Other", "One"])
    chat.page.get_by_label("Search conversations").fill("uno")
    chat.titles.click()
    expect(chat.questions).to_have_text(["One", "Two"])
    chat.page.once("dialog", lambda dialog: dialog.accept())
    chat.titles.hover()
    chat.button("Delete One").click()
    chat.page.reload()
    expect(chat.titles).to_have_text(["Other"])


def test_a_double_click_sends_once_and_stopped_answers_keep_their_questions(chat, engine):
    engine.allowed_steps = 0
    engine.tokens_per_step = 1
    chat.field.fill("One")
    chat.button("Send").dblclick(delay=20)
    engine.allowed_steps = 1
    expect(chat.answers).to_have_text([re.compile("^Hel")])
    expect(chat.mark).to_be_hidden()
    chat.page.wait_for_timeout(400)  # any sooner would be a double tap
    chat.button("Stop").click()
    expect(chat.mark).to_have_text("Stopped")
    wait_until(lambda: engine.generations[0].cancelled)
    begun = chat.answers.text_content().strip()

    engine.allowed_steps = 0
    chat.send("Two")
    chat.page.keyboard.press("Escape")
    expect(chat.page.locator(".mark")).to_have_text(["Stopped", "Stopped"])
    engine.allowed_steps = math.inf
    chat.ask("Three")
    assert chat.history() == [("user", "One"), ("assistant", begun), ("user", "Two\n\nThree")]

    chat.field.focus()
    ime = chat.page.context.new_cdp_session(chat.page)
    ime.send("Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3})
    ime.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    ime.send("Input.insertText", {"text": "日本"})
    chat.page.keyboard.press("Shift+Enter")
    expect(chat.field).to_have_value("日本\n")


def contrast(element):
    def luminance(colour):
        channels = [int(each) / 255 for each in re.findall(r"\d+", colour)]
        linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    colours = element.evaluate("node => [getComputedStyle(node).color, getComputedStyle(node).backgroundColor]")
    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_errors_are_in_view_and_in_plain_words_when_the_chat_fills_a_small_dark_window(chat, engine, proxy):
    chat.page.set_viewport_size({"width": 320, "height": 560})
    chat.page.emulate_media(color_scheme="dark")
    engine.answer(LINES + MARKDOWN)
    chat.ask("One")
    assert chat.scroll_top() > 560
    assert chat.page.locator("header").bounding_box()["height"] < 60
    assert chat.page.evaluate("[document.body, scroller].every(node => node.scrollWidth <= 320)")

    engine.refusal = Overloaded(128)
    chat.send("Two")
    chat.expect_problem("The server is busy")
    assert contrast(chat.problem) >= 7

    engine.refusal = None
    engine.say("Half an ans")
    engine.failure = EngineFailed()
    chat.button("Try again").click()
    chat.expect_problem("The server is stopping")
    expect(chat.mark).to_have_text("Interrupted by an error")
    expect(chat.mark).to_be_in_viewport()

    engine.answer("Hello.")
    proxy.restart(api_key="sésame")
    chat.button("Try again").click()
    for key in "wrong", "sésame":
        chat.expect_problem("needs an API key")
        chat.button("Enter the key").click()
        chat.page.keyboard.insert_text(key)
        with chat.page.expect_response("**/completions"):
            chat.page.keyboard.press("Enter")
    expect(chat.answers.last).to_have_text("Hello.")
    chat.wait()

    engine.say("Half an ans")
    engine.failure = None
    chat.send("Three")
    expect(chat.answers.last).to_have_text("Half an ans")
    chat.page.reload()
    expect(chat.answers.last).to_have_text("Half an ans")
    expect(chat.mark).to_contain_text("the page was closed")
    expect(chat.problem).to_be_hidden()
    engine.answer("Hello.")
    chat.ask("Four")
    expect(chat.questions).to_have_text(["One", "Two", "Three", "Four"])
    expect(chat.answers.last).to_have_text("Hello.")


def test_a_server_that_stops_in_mid_answer_leaves_a_mark_and_an_error(open_tab, engine):
    engine.say(LINES)
    with serve_app(app_for(engine), engine) as server:
        chat = open_tab(f"http://{HOST}:{server.address[1]}/")
        chat.send("One")
        expect(chat.answers).to_contain_text("Line 59.")
    chat.expect_problem("connection to the server was lost")
    expect(chat.mark).to_have_text("Interrupted by an error")
    chat.button("Try again").click()
    chat.expect_problem("cannot be reached")


def test_a_full_conversation_says_so_and_offers_a_new_one(chat, engine, proxy):
    engine.limits = replace(ROOMY, max_input_tokens=255, max_total_tokens=256)
    proxy.restart()
    chat.send("x" * 300)
    chat.expect_problem("This message is too long")
    chat.ask("y" * 300)
    assert chat.history() == [("user", "y" * 300)]

    engine.answer(LINES)
    chat.set({"Max tokens": "250"})  # more than the room that the prompt leaves
    chat.button("Edit it").click()
    chat.page.get_by_label("Edit the question").fill("One")
    chat.page.keyboard.press("Enter")
    chat.expect_problem("This conversation is full")
    expect(chat.mark).to_have_text("Cut off: the context is full")
    expect(chat.page.locator("#context")).to_have_text("Context: 256 of 256 tokens")

    chat.ask("Two")
    expect(chat.mark).to_contain_text("Not answered")
    chat.expect_problem("This conversation is full")
    chat.button("Start a new chat").click()
    expect(chat.questions).to_have_count(0)
    expect(chat.field).to_have_value("Two")


@pytest.mark.slow
def test_adapters_come_and_go_while_the_page_is_open(chat, engine, proxy):
    choice = chat.page.get_by_label("Model or adapter")
    proxy.restart(adapters=("<i>sql</i>",))
    choice.focus()
    expect(choice.locator("option")).to_have_text(["model", "<i>sql</i>"])
    choice.select_option("<i>sql</i>")
    chat.ask("One")
    assert engine.generations[-1].request.adapter == 1

    proxy.restart()
    chat.send("Two")
    chat.expect_problem("“<i>sql</i>” is not loaded")
    choice.select_option(label="model")
    chat.button("Try again").click()
    expect(chat.answers).to_have_text(["Hello.", "Hello."])
    assert engine.generations[-1].request.adapter == 0


def hostile_replies(bait):
    """`bait` is on the test's own server, which notes any request for it."""
    run = "window.pwned=1"
    return [
        f"![image]({bait}) ![image][ref] [![a]({bait})]({bait})\n\n[ref]: {bait}",
        f'<img src="{bait}" onerror="{run}"> <script>{run}</script> <svg onload="{run}"><image href="{bait}"/></svg>',
        f'<style>@import "{bait}";</style> <p style="background:url({bait})" class="banner" id="send">x</p>',
        f'<link rel="prefetch" href="{bait}"> <meta http-equiv="refresh" content="0;url={bait}"> <base href="{bait}">',
        f'<form action="{bait}"><input autofocus onfocus="{run}"><button>go</button></form>\n\n- [x] task',
        f'<iframe src="{bait}"></iframe> <video poster="{bait}"></video> <object data="{bait}"></object>',
        f"[a](javascript:{run}) [b](JaVa&#9;Script:{run}) <javascript:{run}> [c](data:text/html,x) [d](/health)",
        f'![e](javascript:{run}) [f]({bait} "\\" onmouseover=\\"{run}")',
        f"`</code><img src={bait}>` <code><img src={bait}",
        f'```"><img/src={bait}>\n</pre><img src={bait}>\n```\n\n```html\n<script src="{bait}"></script>\n```',
    ]


def test_model_output_can_neither_run_nor_fetch(chat, engine, proxy):
    bait = f"{proxy.origin}/bait"
    hostile = "\n\n".join(hostile_replies(bait))
    engine.answer(f"<think>\n{hostile}\n</think>\n\n{hostile}")
    chat.page.evaluate(
        "refused = []; addEventListener('securitypolicyviolation', e => refused.push(e.violatedDirective))"
    )
    chat.ask(hostile)
    chat.page.locator("summary").click()
    expect(chat.page.locator(".thought .markdown")).to_contain_text("<script>window.pwned=1</script>")
    chat.button("Drafts").click()

    inside = chat.page.locator(".markdown *, .tokens *, .bubble *, #conversations a *")
    tags = inside.evaluate_all("nodes => nodes.map(node => node.localName)")
    assert set(tags) == {"div", "p", "a", "ul", "li", "code", "pre", "span", "figure", "figcaption", "button"}
    names = inside.evaluate_all("nodes => nodes.flatMap(node => node.getAttributeNames())")
    assert set(names) <= {"dir", "href", "title", "target", "rel", "class", "type", "aria-label", "tabindex"}
    links = chat.page.locator(".markdown a[href]").evaluate_all("links => links.map(link => [link.href, link.target])")
    assert links and all(href.startswith(bait) and target == "_blank" for href, target in links)
    assert chat.page.evaluate("[window.pwned ?? null, refused]") == [None, []]
    assert not [url for url in chat.urls if "bait" in url]

    # Had the sanitizer let something through, the policy would stop it.
    chat.page.evaluate(
        """bait => {
            const add = (tag, fields) => document.body.appendChild(Object.assign(document.createElement(tag), fields));
            add("img", {src: bait}), add("iframe", {src: bait}), add("style", {textContent: `@import "${bait}";`});
            add("form", {action: bait}).submit();
            try { add("div", {innerHTML: "<b>bold</b>"}); } catch {}
        }""",
        bait,
    )
    wait_until(lambda: len(chat.page.evaluate("refused")) >= 5)
    directives = {"img-src", "frame-src", "style-src-elem", "form-action", "require-trusted-types-for"}
    assert set(chat.page.evaluate("refused")) == directives
    chat.urls.clear()  # Chromium lists what it refused too; the fixture checks that the server saw none of it


@pytest.mark.slow
def test_the_docs_page_runs_no_other_script_than_the_one_it_names(chat):
    """It shares the playground's storage. The CDN is a mock that sends a changed script."""
    changed = dict(body="window.ran = true", content_type="text/javascript")
    page = chat.page.context.new_page()
    readable = {"Access-Control-Allow-Origin": "*"}
    page.route(re.compile("^https:"), lambda route: route.fulfill(**changed, headers=readable))
    with page.expect_response("**/swagger-ui-bundle.js"):
        page.goto(f"{chat.home}/docs")
    assert page.evaluate("window.ran") is None
    expect(page.get_by_role("link", name="openapi.json")).to_be_visible()


@pytest.mark.slow
def test_a_stream_keeps_the_selection_and_the_scroll_position_and_ends_as_if_rendered_at_once(chat, engine):
    opening = f"{LINES}Still **growing"
    engine.answer(f"{opening} text**.\n\n{MARKDOWN}\n{LINES}The end.")
    engine.tokens_per_step = 1
    engine.allowed_steps = len(engine.tokenizer.encode(opening, add_special_tokens=False))
    chat.send("One")
    growing = chat.answers.get_by_text("Still **growing")
    expect(growing).to_be_in_viewport()

    growing.select_text()
    top = chat.scroll_top()
    for _ in range(8):  # so that paints fall inside the blocks
        engine.allowed_steps += len(MARKDOWN) // 8
        chat.page.wait_for_timeout(30)
    expect(chat.answers).to_contain_text("quoted")
    assert (chat.page.evaluate("getSelection().toString()"), chat.scroll_top()) == ("Still **growing", top)
    chat.page.evaluate("getSelection().removeAllRanges()")
    expect(chat.answers.locator("strong").first).to_have_text("growing text")

    chat.button("Go to the end").click()
    chat.page.locator("#scroller").evaluate("scroller => scroller.scrollBy(0, -10)")
    top = chat.scroll_top()
    engine.allowed_steps = math.inf
    chat.wait()
    assert chat.scroll_top() == top
    streamed = chat.answers.inner_html()
    chat.page.reload()
    assert chat.answers.inner_html() == streamed


@pytest.mark.slow
def test_two_tabs_share_conversations_and_settings_and_lose_no_turn(chat, open_tab, engine):
    chat.ask("One")
    other = open_tab(chat.page.url)
    other.set({"System prompt": "Be brief."})
    other.ask("Two")
    expect(chat.answers).to_have_text(["Hello.", "Hello."])

    engine.tokens_per_step = 1
    engine.allowed_steps = 1
    chat.send("From the first tab")
    expect(other.mark).to_contain_text("Unfinished")
    other.send("From the second tab")
    engine.allowed_steps = math.inf
    chat.wait()
    other.wait()
    assert chat.history()[0] == ("system", "Be brief.")
    for tab, question in (chat, "From the first tab"), (other, "From the second tab"):
        expect(tab.titles).to_have_count(2)
        tab.page.reload()
        expect(tab.questions.last).to_have_text(question)
        expect(tab.answers.last).to_have_text("Hello.")


@pytest.mark.slow
def test_damaged_entries_and_a_full_storage_cost_nothing_else(chat, engine):
    engine.tokens_per_step = 1
    engine.allowed_steps = 1
    chat.send("One")
    expect(chat.answers).to_contain_text("Hel")
    chat.page.evaluate("""() => {
        const [key] = Object.keys(localStorage), good = JSON.parse(localStorage[key]);
        const name = id => key.replace(good.id, id), turn = good.turns[0];
        const changes = {cycle: {turns: [{...turn, parent: 0}]}, bare: {turns: [{...turn, answer: 1}]}, end: {last: 7}};
        for (const id in changes) localStorage[name(id)] = JSON.stringify({...good, id, ...changes[id]});
        localStorage[name("cut")] = localStorage[key].slice(0, 40);
        localStorage[name("newer").replace("plait:1:", "plait:2:")] = "[]";
        localStorage[key.replace(/conversation:.*/, "settings")] = '{"system": 5, "top_k": "7"}';
    }""")
    chat.page.reload()
    engine.allowed_steps = math.inf
    expect(chat.titles).to_have_text(["One"])
    expect(chat.answers).to_contain_text("Hel")
    expect(chat.mark).to_contain_text("Unfinished")
    expect(chat.page.locator("#unreadable")).to_contain_text("not listed: 4")

    chat.page.evaluate("""() => {
        for (let size = 1 << 22; size > 0; size >>= 1) try { localStorage[size] = "x".repeat(size); } catch {}
    }""")
    chat.ask("Two")
    assert chat.sent[-1]["top_k"] == 7
    expect(chat.page.get_by_text("storage is full")).to_be_in_viewport()
    chat.page.evaluate("localStorage.removeItem(1 << 22)")
    chat.ask("Three")
    expect(chat.page.get_by_text("storage is full")).to_be_hidden()
    chat.page.reload()
    expect(chat.questions).to_have_text(["One", "Two", "Three"])


@pytest.mark.slow
def test_the_page_works_with_its_storage_turned_off(open_tab):
    refusing = "Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('', 'SecurityError'); }})"
    chat = open_tab(before=refusing)
    chat.ask("One")
    chat.button("New chat").click()
    chat.titles.click()
    expect(chat.answers).to_have_text(["Hello."])
    expect(chat.page.get_by_text("turned off")).to_be_in_viewport()


@pytest.mark.slow
def test_markdown_that_is_nested_too_deeply_to_parse_shows_as_text(chat, engine):
    engine.tokens_per_step = 5000
    engine.answer(">" * 20_000 + " the core")
    chat.ask("One")
    expect(chat.answers).to_contain_text("the core")
