// The field for the next message, and the button that sends it or stops the answer.

import { byId, setText } from "./dom.js";

const DOUBLE_TAP_MS = 400;
const IME_KEY_CODE = 229; // Safari ends a composition before the keydown, and leaves only this sign of it

const field = byId("message");
const sendButton = byId("send");
const hasTouchKeyboard = matchMedia("(pointer: coarse)");
let isBusy = false;

const isComposing = (event) => event.isComposing || event.keyCode === IME_KEY_CODE;
export const isEscape = (event) => event.key === "Escape" && !isComposing(event);

/** A touch keyboard has no Shift+Enter, so there Enter starts a line. */
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !isComposing(event) && !hasTouchKeyboard.matches;
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export function setUpComposer({ send, stop }) {
  function submit() {
    const text = field.value;
    if (isBusy || !text.trim()) return;
    setMessage("");
    send(text);
  }

  let lastClick = -Infinity;
  sendButton.onclick = (event) => {
    // The first click turns Send into Stop, which the second half of a double click must not press.
    const isRepeat = event.detail > 1 || event.timeStamp - lastClick < DOUBLE_TAP_MS;
    lastClick = event.timeStamp;
    if (!isRepeat) (isBusy ? stop : submit)();
    focusComposer();
  };
  field.oninput = () => fitHeight(field);
  field.onkeydown = (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    submit();
  };
  addEventListener("keydown", (event) => {
    const closesSomething = event.defaultPrevented || document.querySelector("dialog[open], :popover-open");
    if (isEscape(event) && !closesSomething) stop();
  });
}

export function showComposer(busy) {
  isBusy = busy;
  setText(sendButton, busy ? "Stop" : "Send");
}

/** Puts a question back, unless the user has begun another. */
export function offerMessage(text) {
  if (!field.value.trim()) setMessage(text);
}

/** A touch keyboard would cover the answer. */
export function focusComposer() {
  if (!hasTouchKeyboard.matches) field.focus();
}

function setMessage(text) {
  field.value = text;
  fitHeight(field);
}
