// An answer: its folded thought, its text, its tokens, and how it ended.

import { draftCounts } from "./answer.js";
import { element, setText } from "./dom.js";
import { DraftsView } from "./drafts-view.js";
import { MarkdownView } from "./markdown-view.js";

const MARKS = {
  unfinished: "Unfinished: the page was closed, or another tab is still writing",
  stopped: "Stopped",
  limit: "Cut off at the token limit",
  full: "Cut off: the context is full",
  refused: "Not answered: the question does not fit, and is left out from here on",
  failed: "Interrupted by an error",
};

export class AnswerView {
  #summary = element("summary");
  #reasoning = new MarkdownView();
  #thought = element("details", { className: "thought" }, this.#summary, this.#reasoning.root);
  #content = new MarkdownView();
  #drafts = new DraftsView();
  #mark = element("p", { className: "mark" });
  root = element(
    "div",
    { className: "answer" },
    element("div", { className: "rendered" }, this.#thought, this.#content.root),
    this.#drafts.root,
    this.#mark,
  );

  constructor(onUnfold) {
    this.#thought.ontoggle = onUnfold;
  }

  show(answer, { isStreaming, showDrafts }) {
    this.root.ariaBusy = isStreaming;
    this.#thought.hidden = !answer.reasoning.trim();
    setText(this.#summary, isStreaming && !answer.content ? "Thinking…" : "Reasoning");
    if (this.#thought.open) this.#reasoning.show(answer.reasoning, isStreaming);
    this.#content.show(answer.content, isStreaming);

    this.#drafts.root.hidden = !showDrafts || answer.tokens.length === 0;
    if (!this.#drafts.root.hidden) this.#drafts.show(answer);
    setText(this.#mark, isStreaming ? "" : markOf(answer));
  }
}

export function figuresOf(answer) {
  const count = answer.tokens.length;
  if (count === 0) return [];
  return [
    answer.model,
    `${count.toLocaleString("en")} ${count === 1 ? "token" : "tokens"}`,
    answer.tokensPerSecond > 0 && `${answer.tokensPerSecond.toFixed(1)} tokens/s`,
    `${(count / draftCounts(answer).steps).toFixed(2)} tokens a step`,
    `first token in ${answer.firstTokenMs.toLocaleString("en")} ms`,
  ].filter(Boolean);
}

function markOf({ ending, tokens, content }) {
  if (ending === "failed" && tokens.length === 0) return "Not answered";
  if (ending === "done" && !content.trim()) return "The answer is empty";
  return MARKS[ending] ?? "";
}
