// The turns of the open conversation.

import { shownTurns, versionsOf } from "./conversation.js";
import { byId } from "./dom.js";
import { TurnView } from "./turn-view.js";

const list = byId("turns");
const views = new Map(); // by turn, in the order of the page

export const viewOf = (turn) => views.get(turn);

/** `streaming` is the answer that is being written, if any. `actions` are those of `TurnView`. */
export function showTranscript(conversation, { streaming, showDrafts, actions }) {
  const turns = new Set(shownTurns(conversation));
  for (const [turn, view] of views) {
    if (turns.has(turn)) continue;
    view.root.remove();
    views.delete(turn);
  }
  for (const turn of turns) {
    if (!views.has(turn)) {
      views.set(turn, new TurnView(turn, actions));
      list.append(viewOf(turn).root);
    }
    const versions = versionsOf(conversation, turn);
    viewOf(turn).show({ versions, showDrafts, isBusy: Boolean(streaming), isStreaming: turn.answer === streaming });
  }
  byId("welcome").hidden = turns.size > 0;
}
