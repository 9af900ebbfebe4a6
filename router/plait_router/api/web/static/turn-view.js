// A question, its answer, and the buttons of both.

import { AnswerView, figuresOf } from "./answer-view.js";
import { copy } from "./clipboard.js";
import { fitHeight, isEscape, isSendKey } from "./composer.js";
import { button, element, patchChildren, setText } from "./dom.js";

export class TurnView {
  #turn;
  #actions;
  #answer;
  #question;
  #versions = [];
  #position = element("span");
  #figures = element("div", { className: "figures" });
  #earlier = button("‹", () => this.#step(-1), { ariaLabel: "Previous version" });
  #later = button("›", () => this.#step(1), { ariaLabel: "Next version" });
  #switcher = element("span", { className: "versions" }, this.#earlier, this.#position, this.#later);
  #edit = button("Edit", () => this.edit());
  #copy = button("Copy", () => copy(this.#turn.answer.content, this.#copy), { ariaLabel: "Copy the answer" });
  #regenerate = button("Regenerate", () => this.#actions.askAgain(this.#turn, this.#turn.question));

  /** `actions` has `askAgain(turn, question)`, `switchTo(turn, isLater)` and `repaint()`. */
  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    this.#answer = new AnswerView(actions.repaint);
    const copyQuestion = button("Copy", () => copy(turn.question, copyQuestion), { ariaLabel: "Copy the question" });
    this.#question = element(
      "div",
      { className: "question" },
      element("div", { className: "bubble", dir: "auto" }, turn.question),
      element("div", { className: "buttons" }, copyQuestion, this.#edit),
    );
    const buttons = element(
      "div",
      { className: "buttons" },
      this.#switcher,
      this.#copy,
      this.#regenerate,
      this.#figures,
    );
    this.root = element("article", {}, this.#question, this.#answer.root, buttons);
  }

  /** The conversation `isBusy` while any of its answers streams. */
  show({ versions, isBusy, isStreaming, showDrafts }) {
    const { answer } = this.#turn;
    this.#answer.show(answer, { isStreaming, showDrafts });
    patchChildren(this.#figures, element("div", {}, ...figuresOf(answer).map((text) => element("span", {}, text))));

    this.#versions = versions;
    this.#switcher.hidden = versions.length === 1;
    setText(this.#position, `${versions.indexOf(this.#turn) + 1}/${versions.length}`);
    this.#earlier.disabled = isBusy || this.#turn === versions[0];
    this.#later.disabled = isBusy || this.#turn === versions.at(-1);
    this.#edit.disabled = isBusy;
    this.#regenerate.disabled = isBusy;
    this.#copy.disabled = !answer.content;
  }

  edit() {
    if (!this.#question.isConnected) return this.root.querySelector("textarea").focus();
    const field = element("textarea", { value: this.#turn.question, dir: "auto", ariaLabel: "Edit the question" });
    const cancel = () => {
      editor.replaceWith(this.#question);
      this.#edit.focus();
    };
    const submit = () => {
      if (field.value.trim()) this.#actions.askAgain(this.#turn, field.value);
    };
    const buttons = [button("Cancel", cancel), button("Ask again", submit, { className: "primary" })];
    const editor = element("div", { className: "editor" }, field, element("div", { className: "buttons" }, ...buttons));
    field.oninput = () => fitHeight(field);
    field.onkeydown = (event) => {
      if (isEscape(event)) cancel();
      else if (isSendKey(event)) submit();
      else return;
      event.preventDefault();
    };
    this.#question.replaceWith(editor);
    fitHeight(field);
    field.focus();
  }

  /** Keeps the keyboard's place when this turn has replaced another version. */
  focusSwitcher(isLater) {
    const inOrder = isLater ? [this.#later, this.#earlier] : [this.#earlier, this.#later];
    inOrder.find((each) => !each.disabled).focus();
  }

  #step(by) {
    const version = this.#versions[this.#versions.indexOf(this.#turn) + by];
    this.#actions.switchTo(version, by > 0);
  }
}
