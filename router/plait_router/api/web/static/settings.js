// The settings and their dialog. A field's value is kept as the text that was typed.

import { byId } from "./dom.js";
import * as storage from "./storage.js";

const ENTRY = "settings";
const NUMBERS = ["temperature", "max_tokens", "top_p", "top_k", "min_p", "repetition_penalty", "seed"];
const DEFAULTS = {
  ...Object.fromEntries(NUMBERS.map((name) => [name, ""])),
  reasoning_effort: "",
  system: "",
  key: "",
  adapter: "",
  showDrafts: false,
};

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];

export const settings = load();

export function changeSetting(name, value) {
  settings[name] = value;
  storage.write(ENTRY, settings);
}

/** The fields of a request. One that is left out takes the server's default. */
export function samplingFields() {
  const given = NUMBERS.filter((name) => settings[name] !== "");
  const numbers = Object.fromEntries(given.map((name) => [name, Number(settings[name])]));
  return { ...numbers, reasoning_effort: settings.reasoning_effort || undefined };
}

/** Resolves when the dialog closes. */
export function editSettings() {
  for (const field of fields) field.value = settings[field.name];
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

/** The old key is selected, so that a pasted one replaces it. */
export function editKey() {
  const closing = editSettings();
  form.elements.key.focus();
  form.elements.key.select();
  return closing;
}

export function onSettingsChangeElsewhere(listener) {
  storage.onChangeElsewhere((name) => {
    if (name !== ENTRY) return;
    Object.assign(settings, load());
    listener();
  });
}

function load() {
  const stored = storage.read(ENTRY);
  const loaded = { ...DEFAULTS };
  for (const name in DEFAULTS) {
    if (typeof stored?.[name] === typeof DEFAULTS[name]) loaded[name] = stored[name];
  }
  return loaded;
}

for (const field of fields) {
  field.oninput = () => {
    if (field.validity.valid) changeSetting(field.name, field.value);
  };
}
