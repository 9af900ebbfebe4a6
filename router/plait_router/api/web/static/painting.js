// Lets any number of chunks share one paint.

const REST_PER_PAINT = 3; // so painting takes at most a quarter of the time, however long the answer is

/** Returns a function that asks for `paint` to run soon. */
export function throttled(paint) {
  let isPending = false;
  let restUntil = 0;

  function onFrame() {
    const began = performance.now();
    if (began < restUntil) return requestAnimationFrame(onFrame);
    isPending = false;
    paint();
    const ended = performance.now();
    restUntil = ended + REST_PER_PAINT * (ended - began);
  }

  return () => {
    if (!isPending) requestAnimationFrame(onFrame);
    isPending = true;
  };
}
