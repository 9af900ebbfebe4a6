// A conversation is a tree of turns, each a question and its answer. Edit and Regenerate add a sibling, so
// nothing is lost. `parent` and `last` are indices into `turns`. The path to `last` is what the page shows.

import { isAnswer } from "./answer.js";

export const ROOT = -1;
const TITLE_LENGTH = 80;

/** `crypto.randomUUID` is missing over plain http. */
export function randomId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

export function newConversation() {
  return { id: randomId(), revision: "", title: "", updated: 0, turns: [], last: ROOT };
}

export function addTurn(conversation, turn) {
  conversation.last = conversation.turns.push(turn) - 1;
  conversation.title ||= [...turn.question.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
  conversation.updated = Date.now();
}

export const lastTurn = (conversation) => conversation.turns[conversation.last];

export function shownTurns({ turns, last }) {
  const path = [];
  for (let index = last; index !== ROOT; index = turns[index].parent) path.unshift(turns[index]);
  return path;
}

/** The turn and its siblings, oldest first. */
export function versionsOf(conversation, turn) {
  return conversation.turns.filter((each) => each.parent === turn.parent);
}

/** Shows this turn, and the newest turns that follow it. */
export function switchTo(conversation, turn) {
  let index = conversation.turns.indexOf(turn);
  while (index !== -1) {
    conversation.last = index;
    index = conversation.turns.findLastIndex((each) => each.parent === conversation.last);
  }
}

/** A question that got no answer joins the next one, since many templates want the roles to alternate. */
export function messagesOf(conversation, system) {
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { question, answer } of shownTurns(conversation)) {
    if (answer.ending === "refused") continue; // it would make every later question too long as well
    const previous = messages.at(-1);
    if (previous?.role === "user") previous.content += `\n\n${question}`;
    else messages.push({ role: "user", content: question });
    if (answer.content) messages.push({ role: "assistant", content: answer.content });
  }
  return messages;
}

/** Whether a stored value can be shown. */
export function isConversation(value) {
  const isBefore = (index, end) => Number.isInteger(index) && ROOT <= index && index < end;
  const isTurn = (turn, index) =>
    typeof turn?.question === "string" && isBefore(turn.parent, index) && isAnswer(turn.answer);
  return (
    [value?.id, value?.revision, value?.title].every((field) => typeof field === "string") &&
    Number.isFinite(value.updated) &&
    Array.isArray(value.turns) &&
    value.turns.every(isTurn) &&
    isBefore(value.last, value.turns.length)
  );
}
