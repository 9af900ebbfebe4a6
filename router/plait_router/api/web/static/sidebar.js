// The list of conversations.

import { button, byId, element } from "./dom.js";
import * as saved from "./saved.js";

const sidebar = byId("sidebar");
const search = byId("search");
const list = byId("conversations");

/** `actions` has `rename(conversation, title)` and `remove(conversation)`. A link opens a conversation. */
export function showSidebar(open, actions) {
  search.oninput = () => showSidebar(open, actions);
  const focusedId = list.contains(document.activeElement) && document.activeElement.closest("li").dataset.id;
  const matching = saved.newestFirst().filter((each) => mentions(each, search.value.trim().toLowerCase()));
  list.replaceChildren(...matching.map((each) => item(each, each === open, actions)));
  const focused = [...list.children].find((each) => each.dataset.id === focusedId);
  focused?.querySelector("a").focus();

  const count = saved.unreadableCount();
  byId("unreadable").hidden = count === 0;
  byId("unreadable").textContent = `Saved conversations that are damaged and not listed: ${count}`;
}

/** On a phone, the sidebar covers the conversation. */
export function closeSidebar() {
  if (sidebar.matches(":popover-open")) sidebar.hidePopover();
}

function mentions({ title, turns }, words) {
  if (!words) return true;
  const texts = [title, ...turns.flatMap(({ question, answer }) => [question, answer.content])];
  return texts.some((text) => text.toLowerCase().includes(words));
}

function item(conversation, isOpen, actions) {
  const { id, title } = conversation;
  const rename = () => {
    const name = prompt("Name of the conversation", title)?.trim();
    if (name) actions.rename(conversation, name);
  };
  const remove = () => {
    if (confirm(`Delete “${title}”?`)) actions.remove(conversation);
  };
  const link = { href: `#${id}`, title, dir: "auto", ariaCurrent: isOpen ? "page" : null, onclick: closeSidebar };
  const made = element(
    "li",
    {},
    element("a", link, title),
    button("✎", rename, { ariaLabel: `Rename ${title}`, title: "Rename" }),
    button("✕", remove, { ariaLabel: `Delete ${title}`, title: "Delete" }),
  );
  made.dataset.id = id;
  return made;
}
