// Keeps the end of the conversation in view, until the user scrolls up to read.

const NEAR_PIXELS = 8;

const scroller = document.querySelector("#scroller");
const button = document.querySelector("#to-end");

let isFollowing = true;
let lastTop = 0;

export function followEnd() {
  isFollowing = true;
  update();
}

function isAtEnd() {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PIXELS;
}

function noteScrolling() {
  if (isAtEnd()) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
  button.hidden = isFollowing;
}

function update() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  noteScrolling();
}

const sizes = new ResizeObserver(update);
sizes.observe(scroller);
sizes.observe(document.querySelector("#turns"));

scroller.addEventListener("scroll", noteScrolling);
scroller.addEventListener("click", (event) => {
  // Unfolding the thinking would otherwise push its start out of view.
  if (event.target.closest("summary")) isFollowing = false;
});
button.addEventListener("click", followEnd);
