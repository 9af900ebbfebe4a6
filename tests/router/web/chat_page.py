"""The playground as a user works it."""

from playwright.sync_api import expect


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.sent = []  # the bodies of its chat requests
        self.urls = []
        self.crashes = []
        page.on("request", self._note)
        page.on("pageerror", lambda error: self.crashes.append(error))
        self.field = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".bubble")
        self.answers = page.locator(".rendered > .markdown")
        self.mark = page.locator(".mark").last
        self.problem = page.get_by_role("alert")
        self.titles = page.locator("#conversations a")

    def _note(self, request):
        self.urls.append(request.url)
        if request.method == "POST":
            self.sent.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        self.field.fill(text)
        self.field.press("Enter")

    def wait(self):
        self.page.wait_for_selector("#send:text-is('Send')")

    def ask(self, text):
        self.send(text)
        self.wait()

    def set(self, values):
        self.button("Settings").click()
        for label, value in values.items():
            self.page.get_by_label(label).fill(value)
        self.page.keyboard.press("Escape")

    def history(self):
        return [(message["role"], message["content"]) for message in self.sent[-1]["messages"]]

    def expect_problem(self, words):
        expect(self.problem).to_contain_text(words)
        expect(self.problem).to_be_in_viewport(ratio=1)

    def pasted(self):
        self.field.fill("")
        self.field.press("Control+V")
        return self.field.input_value()

    def scroll_top(self):
        return self.page.locator("#scroller").evaluate("scroller => scroller.scrollTop")
