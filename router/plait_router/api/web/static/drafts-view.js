// An answer's tokens as the model wrote them, with those that a draft guessed in colour.

import { draftCounts } from "./answer.js";
import { element, setText } from "./dom.js";

export class DraftsView {
  #legend = element("span");
  #tokens = element("div", { className: "tokens" });
  #line = null; // each line is a block, so the browser lays out only the last one again
  #count = 0;
  root = element(
    "section",
    { className: "drafts", ariaLabel: "Drafted tokens" },
    element(
      "div",
      { className: "legend" },
      element("span", { className: "drafted" }, "Guessed by a draft"),
      this.#legend,
    ),
    this.#tokens,
  );

  show(answer) {
    for (; this.#count < answer.tokens.length; this.#count++) {
      this.#add(answer.tokens[this.#count], answer.drafted[this.#count] === "1");
    }
    const { guessed, steps } = draftCounts(answer);
    const [some, all, inSteps] = [guessed, this.#count, steps].map((count) => count.toLocaleString("en"));
    setText(this.#legend, `${some} of ${all} tokens, ${inSteps} ${steps === 1 ? "step" : "steps"}`);
  }

  #add(text, isDrafted) {
    this.#line ??= this.#tokens.appendChild(element("div"));
    this.#line.append(isDrafted ? element("span", { className: "drafted" }, text) : text);
    if (text.endsWith("\n")) this.#line = null;
  }
}
