// Why nothing comes. The server's list of models tells whether one is loading, and whether the server answers at all.

import { findModel, refreshModels, shortName } from "./models.js";

const FIRST_LOOK_MS = 300;
const LOOK_EVERY_MS = 1500;
/** A shorter silence needs no excuse. */
const PATIENCE_MS = 4000;

const BUSY = "Still waiting. The server is busy, or is reading the conversation. “Stop” ends the wait.";
const LOOKING = "Still waiting. A model can take a minute or more to read an image. “Stop” ends the wait.";
const STALLED = "The server is not answering. Wait for it, or choose “Stop” and then “Retry”.";

/** Calls `show` with a hint for the user, and with "" when `break` says that something came. */
export function watchSilence({ model, hasImages }, show) {
  let since = performance.now();
  let hasBegun = false;
  let timer = setTimeout(look, FIRST_LOOK_MS);

  async function look() {
    const mine = timer;
    const isAnswering = await refreshModels();
    if (timer !== mine) return;
    if (!isAnswering) show(STALLED);
    else if (!hasBegun && explainLoading()) since = performance.now();
    else if (performance.now() - since < PATIENCE_MS) show("");
    else show(hasImages && !hasBegun ? LOOKING : BUSY);
    timer = setTimeout(look, LOOK_EVERY_MS);
  }

  function explainLoading() {
    const { id, state } = findModel(model) ?? {};
    if (state === "loading") show(`Loading ${shortName(id)}…`);
    else if (state === "waiting") show(`${shortName(id)} will load when other models have finished and made room.`);
    else return false;
    return true;
  }

  function end() {
    clearTimeout(timer);
    timer = null;
  }

  return {
    end,
    break() {
      end();
      show("");
      // The top bar may still say that the model is loading.
      if (!hasBegun && findModel(model)?.state !== "loaded") refreshModels();
      hasBegun = true;
      since = performance.now();
      timer = setTimeout(look, PATIENCE_MS);
    },
  };
}
