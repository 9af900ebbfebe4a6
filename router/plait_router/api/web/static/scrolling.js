// Follows a growing answer, until the user scrolls up or selects text.

import { byId, isSelected } from "./dom.js";

const NEAR_THE_END = 24; // pixels

const scroller = byId("scroller");
const toEndButton = byId("to-end");
let isFollowing = true;
let lastTop = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  showButton();
}

/** For after the content has grown. */
export function follow() {
  noteScrolling(); // its event may still be on the way
  if (isSelected(scroller)) isFollowing = false;
  if (isFollowing) scrollToEnd();
  else showButton();
}

export function showButton() {
  toEndButton.hidden = distanceToEnd() <= NEAR_THE_END;
}

function noteScrolling() {
  const moved = scroller.scrollTop - lastTop;
  if (moved < 0 && distanceToEnd() > 1) isFollowing = false;
  if (moved > 0 && distanceToEnd() <= NEAR_THE_END) isFollowing = true;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  noteScrolling();
  showButton();
};
// A wheel's scrolling is animated, and the next paint would cancel it before it has moved.
scroller.addEventListener(
  "wheel",
  ({ deltaY }) => {
    if (deltaY < 0 && scroller.scrollTop > 0) isFollowing = false;
  },
  { passive: true },
);
toEndButton.onclick = () => {
  scrollToEnd();
  scroller.focus();
};
new ResizeObserver(follow).observe(scroller); // a banner or a longer message takes some of its height
