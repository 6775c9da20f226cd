// A press often puts another button under the pointer, as Send does Stop. So a double click counts as one.

const DOUBLE_TAP_MS = 300;
const DOUBLE_TAP_PIXELS = 20;

export const touchScreen = matchMedia("(pointer: coarse)");

export function ignoreRepeatedPresses() {
  let lastClick = null;
  const swallowIf = (type, isRepeat) => {
    const swallow = (event) => {
      if (!isRepeat(event) || !event.target.closest("button:not([data-repeats])")) return;
      event.preventDefault();
      event.stopPropagation();
    };
    document.addEventListener(type, swallow, { capture: true });
  };
  swallowIf("keydown", (event) => event.repeat && event.key === "Enter");
  // Or the button would take back the focus that its first click gave away.
  swallowIf("mousedown", (event) => event.detail > 1);
  swallowIf("click", (click) => {
    const isRepeat = click.detail > 1 || isDoubleTap(lastClick, click);
    lastClick = click;
    return isRepeat;
  });
}

/** Not every phone counts taps. */
function isDoubleTap(first, second) {
  if (!touchScreen.matches || !first || !second.detail) return false;
  const distance = Math.hypot(second.x - first.x, second.y - first.y);
  return second.timeStamp - first.timeStamp < DOUBLE_TAP_MS && distance < DOUBLE_TAP_PIXELS;
}
