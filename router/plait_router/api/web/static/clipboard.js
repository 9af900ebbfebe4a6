// The Copy buttons.

import { element } from "./dom.js";

const FEEDBACK_MS = 1500;

export async function copy(text, button) {
  const isCopied = await write(text);
  button.dataset.feedback = isCopied ? "Copied" : "Not copied";
  setTimeout(() => delete button.dataset.feedback, FEEDBACK_MS);
}

function write(text) {
  if (!navigator.clipboard) return writeOverPlainHttp(text);
  return navigator.clipboard.writeText(text).then(
    () => true,
    () => false,
  );
}

/** Only https and localhost have `navigator.clipboard`. */
function writeOverPlainHttp(text) {
  const focused = document.activeElement;
  const field = element("textarea", { className: "offscreen", value: text, readOnly: true });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}
