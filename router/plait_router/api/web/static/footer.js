// What stands around the composer: the last answer's problem, and the context used.

import { lastTurn, shownTurns } from "./conversation.js";
import { button, byId, element, setText } from "./dom.js";

const LABELS = { retry: "Try again", key: "Enter the key", new: "Start a new chat", edit: "Edit it" };

const banner = byId("problem");
const context = byId("context");
let troubled = null; // the turn whose problem is shown

/** `remedies` has a function of the turn for each of the labels. */
export function showProblem(conversation, remedies) {
  const last = lastTurn(conversation);
  const turn = last?.answer.problem ? last : null;
  if (turn === troubled) return;
  troubled = turn;
  banner.hidden = !turn;
  if (!turn) return banner.replaceChildren();
  const remedy = Object.hasOwn(LABELS, turn.answer.remedy) ? turn.answer.remedy : "retry";
  const action = button(LABELS[remedy], () => remedies[remedy](turn), { className: "outlined" });
  banner.replaceChildren(element("span", {}, turn.answer.problem), action);
}

export function showContext(conversation, size) {
  const used = shownTurns(conversation).findLast(({ answer }) => answer.contextTokens)?.answer.contextTokens ?? 0;
  context.hidden = size === Infinity;
  const [meter, words] = context.children;
  meter.value = used / size;
  setText(words, `Context: ${used.toLocaleString("en")} of ${size.toLocaleString("en")} tokens`);
}
