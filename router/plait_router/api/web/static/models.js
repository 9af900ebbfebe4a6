// The choice between the model and its adapters, which a server may load and unload while it runs.

import { listModels } from "./api.js";
import { byId } from "./dom.js";
import { changeSetting, settings } from "./settings.js";

const select = byId("model");
let cards = [];

const modelName = () => cards[0]?.id.split("/").findLast(Boolean) ?? ""; // a phone has no room for the owner
export const chosenName = () => settings.adapter || modelName();
export const contextSize = () => cards[0]?.max_model_len ?? Infinity;

/** If the server does not answer, the old list stays, and the next question reports it. */
export async function refreshModels() {
  cards = await listModels().catch(() => cards);
  showModels();
}

/** A chosen adapter that has gone stays chosen, so that no answer comes from another model unnoticed. */
export function showModels() {
  const adapters = cards.filter((card) => card.parent).map((card) => card.id);
  const options = [new Option(modelName() || "Model", ""), ...adapters.map((name) => new Option(name, name))];
  if (settings.adapter && !adapters.includes(settings.adapter)) {
    options.push(new Option(`${settings.adapter} (not loaded)`, settings.adapter));
  }
  const isSame = options.length === select.length && options.every((option, at) => option.isEqualNode(select[at]));
  if (!isSame) select.replaceChildren(...options);
  select.value = settings.adapter;
  select.title = cards[0]?.id ?? "";
}

select.onchange = () => {
  changeSetting("adapter", select.value);
  showModels();
};
select.onfocus = refreshModels;
select.onpointerenter = refreshModels;
addEventListener("focus", refreshModels);
