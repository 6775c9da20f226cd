// Which images a model is sent, and why it cannot be sent some. The page knows before it uploads anything.

import { imagesOf } from "./image.js";
import { findModel, hasSeeingModel, shortName } from "./models.js";

const MIB = 2 ** 20;

/** A model that is not listed gets the benefit of the doubt, and the server has the last word. */
export function sees(name) {
  return findModel(name)?.imageCaps !== null;
}

/** Why a message with these images cannot follow these turns, or "" if it can. */
export function objection(name, images, history) {
  const { id, imageCaps: caps } = findModel(name) ?? {};
  if (!sees(name)) return images.length ? `${shortName(id)} cannot see images. ${cureOfBlindness(images)}` : "";
  if (!caps) return "";
  const all = [...history.flatMap(imagesOf), ...images];
  const giant = all.find(({ width, height }) => width * height > caps.max_pixels);
  if (giant) {
    const [has, most] = [giant.width * giant.height, caps.max_pixels].map((pixels) => pixels.toLocaleString("en"));
    return `“${giant.name}” has ${has} pixels, and this server takes ${most}. Attach a smaller copy in its place.`;
  }
  const [own, total] = [excess(images, caps), excess(all, caps)];
  if (own) return `This message has ${own}. Remove ${images.length > 1 ? "some" : "it, and attach a smaller copy"}.`;
  return total && `This conversation would have ${total}. Start a “New chat”, or “Remove” an earlier message.`;
}

/** What a user should know before going on with a model that cannot see the earlier images. */
export function caveat(name, history) {
  if (sees(name) || !history.flatMap(imagesOf).length) return "";
  return `${shortName(findModel(name).id)} cannot see images, so it is sent only the text of this conversation.`;
}

function cureOfBlindness(images) {
  const other = hasSeeingModel() ? "choose a model in the top bar that can" : "start the server with a model that can";
  return `Remove the ${images.length > 1 ? "images" : "image"}, or ${other}.`;
}

function excess(images, { max_count, max_bytes }) {
  const size = images.reduce((sum, image) => sum + image.size, 0);
  if (images.length > max_count) return `${images.length} images, and this server takes ${max_count}`;
  if (size <= max_bytes) return "";
  return `${inMib(size, Math.ceil)} MiB of images, and this server takes ${inMib(max_bytes, Math.floor)}`;
}

function inMib(bytes, round) {
  return round((bytes / MIB) * 100) / 100;
}
