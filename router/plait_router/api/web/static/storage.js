// JSON in localStorage, which may be full, turned off, damaged, or changed by another tab.

import { byId } from "./dom.js";

// A new format takes a new number, so no page reads or overwrites entries that it does not understand.
const FORMAT_VERSION = 1;
// The path keeps apart the servers that share a host behind a proxy.
const PREFIX = `plait:${FORMAT_VERSION}:${new URL(".", location.href).pathname}:`;

const unsaved = new Set();

export function names() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return [];
  }
}

/** Null if the entry is missing or is not JSON. */
export function read(name) {
  try {
    return JSON.parse(localStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Returns whether it worked. The page shows a warning for as long as any entry is unsaved. */
export function write(name, value) {
  try {
    localStorage.setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  showWarning();
  return !unsaved.has(name);
}

export function remove(name) {
  if (names().includes(name)) localStorage.removeItem(PREFIX + name);
  unsaved.delete(name);
  showWarning();
}

export const isUnsaved = (name) => unsaved.has(name);

/** The listener gets the name of each entry that another tab writes or removes. */
export function onChangeElsewhere(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}

function showWarning() {
  byId("unsaved").hidden = unsaved.size === 0;
}
