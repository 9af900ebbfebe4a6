// An answer as it is stored, and how a stream fills it.

import { chatChunks } from "./api.js";
import { FULL, problemOf } from "./problems.js";

export const PAGE_CLOSED = Symbol("a reason to abort that leaves the answer unfinished");

export function newAnswer(model) {
  return {
    model,
    content: "",
    reasoning: "",
    tokens: [], // the text of each, with the thought and its marks
    drafted: "", // a "1" for each token that a draft guessed, and a "0" for each other
    contextTokens: 0, // of the prompt and the answer
    firstTokenMs: 0,
    tokensPerSecond: 0,
    ending: "unfinished", // then "done", "stopped", "limit", "full", "refused" or "failed"
    problem: "", // a sentence for the user
    remedy: "", // what the page offers for it
  };
}

export function isAnswer(value) {
  const hasAllFields = Object.entries(newAnswer("")).every(([name, blank]) => typeof value?.[name] === typeof blank);
  return hasAllFields && Array.isArray(value.tokens) && value.tokens.every((text) => typeof text === "string");
}

/** Never throws: however the stream ends, the answer says so. */
export async function streamInto(answer, { fields, contextSize, signal, onProgress }) {
  const timer = new Timer();
  let finishReason = null;
  try {
    for await (const { choices, usage } of chatChunks(fields, signal)) {
      answer.contextTokens = usage?.total_tokens ?? answer.contextTokens;
      for (const choice of choices) {
        append(answer, choice);
        timer.note(answer);
        finishReason = choice.finish_reason;
      }
      onProgress();
    }
    if (finishReason !== "length") answer.ending = "done";
    else if (answer.contextTokens >= contextSize()) Object.assign(answer, { ending: "full" }, FULL);
    else answer.ending = "limit";
  } catch (error) {
    if (signal.reason === PAGE_CLOSED) return;
    if (signal.aborted) answer.ending = "stopped";
    else Object.assign(answer, { ending: "failed" }, problemOf(error, fields));
  }
}

/** A step yields the guesses that it accepted and then one token of the model's own, unless the answer ends first. */
export function draftCounts({ drafted }) {
  const guessed = drafted.replaceAll("0", "").length;
  const steps = drafted.length - guessed + (drafted.endsWith("1") ? 1 : 0);
  return { guessed, steps };
}

function append(answer, { delta, token_sources: sources = [] }) {
  answer.content += delta.content ?? "";
  answer.reasoning += delta.reasoning ?? "";
  for (const { text, drafted } of sources) {
    answer.tokens.push(text);
    answer.drafted += drafted ? "1" : "0";
  }
}

/** Times tokens by their arrival in the browser. */
class Timer {
  #asked = performance.now();
  #first = null;

  note(answer) {
    const now = performance.now();
    this.#first ??= { at: now, tokens: answer.tokens.length };
    answer.firstTokenMs = Math.round(this.#first.at - this.#asked);
    const seconds = (now - this.#first.at) / 1000;
    if (seconds > 0) answer.tokensPerSecond = (answer.tokens.length - this.#first.tokens) / seconds;
  }
}
