// Holds the page's state, and joins what the user does to the parts that show it.

import { newAnswer, PAGE_CLOSED, streamInto } from "./answer.js";
import { focusComposer, offerMessage, setUpComposer, showComposer } from "./composer.js";
import { addTurn, lastTurn, messagesOf, newConversation, switchTo } from "./conversation.js";
import { byId } from "./dom.js";
import { showContext, showProblem } from "./footer.js";
import { chosenName, contextSize, refreshModels, showModels } from "./models.js";
import { throttled } from "./painting.js";
import * as saved from "./saved.js";
import { follow, scrollToEnd, showButton } from "./scrolling.js";
import {
  changeSetting,
  editKey,
  editSettings,
  onSettingsChangeElsewhere,
  samplingFields,
  settings,
} from "./settings.js";
import { closeSidebar, showSidebar } from "./sidebar.js";
import { showTranscript, viewOf } from "./transcript.js";

let open = newConversation(); // the address's fragment names it, so each tab and each reload keeps its own
const streams = new Map(); // by conversation: the answer that is being written, and the controller that stops it

// Asking

async function ask(question, parent) {
  const conversation = open;
  if (streams.has(conversation)) return;
  const answer = newAnswer(chosenName());
  const controller = new AbortController();
  streams.set(conversation, { answer, controller });
  addTurn(conversation, { parent, question, answer });
  save(conversation);
  scrollToEnd();
  focusComposer();

  const messages = messagesOf(conversation, settings.system);
  const fields = { ...samplingFields(), model: settings.adapter || undefined, messages };
  const listing = refreshModels(); // the server may have restarted with other limits
  await streamInto(answer, { fields, contextSize, signal: controller.signal, onProgress: paintAndFollowSoon });
  streams.delete(conversation);
  const isDeleted = saved.find(conversation.id) !== conversation;
  if (!isDeleted) save(conversation);
  if (conversation === open) follow();
  listing.then(paintSoon);
}

/** A last attempt that wrote nothing is not worth a version. */
function askAgain(turn, question) {
  if (streams.has(open)) return;
  if (turn === open.turns.at(-1) && turn.answer.tokens.length === 0) open.turns.pop();
  ask(question, turn.parent);
}

const stop = (conversation) => streams.get(conversation)?.controller.abort();

// What the buttons do

const turnActions = {
  askAgain,
  repaint: () => paintSoon(),
  switchTo(turn, isLater) {
    switchTo(open, turn);
    save(open);
    viewOf(turn).focusSwitcher(isLater);
  },
};

const remedies = {
  retry: (turn) => askAgain(turn, turn.question),
  edit: (turn) => viewOf(turn).edit(),
  new(turn) {
    startNewChat();
    if (turn.answer.tokens.length === 0) offerMessage(turn.question);
  },
  async key(turn) {
    const before = settings.key;
    await editKey();
    if (settings.key !== before && turn === lastTurn(open)) remedies.retry(turn);
  },
};

const sidebarActions = {
  rename(conversation, title) {
    conversation.title = title;
    save(conversation);
  },
  remove(conversation) {
    stop(conversation);
    saved.remove(conversation);
    if (conversation === open) open = newConversation();
    showAll();
  },
};

function startNewChat() {
  if (location.hash) history.pushState(null, "", location.pathname);
  openFromAddress();
}

function openFromAddress() {
  open = saved.find(location.hash.slice(1)) ?? newConversation();
  closeSidebar();
  showAll();
  scrollToEnd();
  focusComposer();
}

function save(conversation) {
  saved.save(conversation);
  showAll();
}

// Showing

function paint() {
  const { showDrafts } = settings;
  byId("show-drafts").ariaPressed = showDrafts;
  document.body.classList.toggle("with-drafts", showDrafts);
  showTranscript(open, { streaming: streams.get(open)?.answer, showDrafts, actions: turnActions });
  showProblem(open, remedies);
  showContext(open, contextSize());
  showComposer(streams.has(open));
  showButton();
}

const paintSoon = throttled(paint);
const paintAndFollowSoon = throttled(() => {
  if (!streams.has(open)) return;
  paint();
  follow();
});

function showAll() {
  const fragment = saved.find(open.id) ? `#${open.id}` : "";
  if (fragment !== location.hash) history.replaceState(null, "", location.pathname + fragment);
  document.title = open.title ? `${open.title} · Plait` : "Plait";
  showSidebar(open, sidebarActions);
  paint();
}

// Events

setUpComposer({ send: (text) => ask(text, open.last), stop: () => stop(open) });
byId("new-chat").onclick = startNewChat;
byId("open-settings").onclick = () => editSettings();
byId("show-drafts").onclick = () => {
  changeSetting("showDrafts", !settings.showDrafts);
  paint();
  follow();
};
addEventListener("hashchange", openFromAddress);
document.addEventListener("selectionchange", paintSoon); // a selection may have held a block back
// The browser is about to cut the connections, which would look like a fault of the server.
addEventListener("beforeunload", () => streams.forEach(({ controller }) => controller.abort(PAGE_CLOSED)));
document.addEventListener("visibilitychange", () => {
  if (document.hidden) [...streams.keys()].forEach(save); // the page may be closing
});
onSettingsChangeElsewhere(() => {
  showModels();
  paint();
});
saved.followOtherTabs(
  (conversation) => streams.has(conversation),
  (id) => {
    if (id === open.id) open = saved.find(id) ?? newConversation();
    showAll();
    follow();
  },
);

openFromAddress();
refreshModels().then(paint);
