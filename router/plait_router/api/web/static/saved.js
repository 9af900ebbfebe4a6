// The saved conversations. Each has an entry of its own, so tabs that write different ones never collide.

import { isConversation, randomId } from "./conversation.js";
import * as storage from "./storage.js";

const PREFIX = "conversation:";
const conversations = new Map(); // by id; also those that the storage refused
const unreadable = new Set(); // names of damaged entries, which are left as they are

export const find = (id) => conversations.get(id);
export const newestFirst = () => [...conversations.values()].sort((a, b) => b.updated - a.updated);
export const unreadableCount = () => unreadable.size;

/** If another tab has changed the conversation meanwhile, this one becomes a copy with a new id. */
export function save(conversation) {
  const stored = storage.read(PREFIX + conversation.id);
  if (isConversation(stored) && stored.revision !== conversation.revision) {
    conversations.set(stored.id, stored);
    conversation.id = randomId();
    conversation.title += " (copy)";
  }
  conversations.set(conversation.id, conversation);
  const revision = randomId();
  if (storage.write(PREFIX + conversation.id, { ...conversation, revision })) conversation.revision = revision;
}

export function remove(conversation) {
  conversations.delete(conversation.id);
  storage.remove(PREFIX + conversation.id);
  const refused = newestFirst().filter(({ id }) => storage.isUnsaved(PREFIX + id));
  refused.forEach(save); // there may be room now
}

/** Takes over what other tabs write, except for conversations that are busy or unsaved in this one. */
export function followOtherTabs(isBusy, onChange) {
  storage.onChangeElsewhere((name) => {
    if (!name.startsWith(PREFIX)) return;
    const id = name.slice(PREFIX.length);
    if (isBusy(find(id)) || storage.isUnsaved(name)) return;
    conversations.delete(id);
    if (storage.names().includes(name)) load(name);
    onChange(id);
  });
}

function load(name) {
  const stored = storage.read(name);
  if (isConversation(stored) && name === PREFIX + stored.id) conversations.set(stored.id, stored);
  else unreadable.add(name);
}

for (const name of storage.names()) {
  if (name.startsWith(PREFIX)) load(name);
}
