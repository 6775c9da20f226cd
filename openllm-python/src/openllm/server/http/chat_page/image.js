// An image is plain data that can be stored: `{ id, key, name, type, size, width, height }`. Its bytes lie apart,
// and are sent just as the user's file had them.

import { addBlob, blobOf } from "./image-store.js";

/** By a file's first bytes, since its name and its declared type are often wrong. */
const SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/webp": /^RIFF.{4}WEBP/s,
  "image/gif": /^GIF8[79]a/,
};
const SIGNATURE_BYTES = 12;
/** Files that users take for images, by their first bytes or their name. */
const CURES = [
  [/^.{4}ftyp(hei|hev|mif1|msf1)/s, /\.hei[cf]$/i, "is a HEIC photo, which models cannot read. Export it as a JPEG."],
  [/^<svg/, /\.svgz?$/i, "is an SVG drawing, which models cannot read. Export it as a PNG."],
  [/^%PDF/, /\.pdf$/i, "is a PDF, which models cannot read. Paste its text, or attach a screenshot of a page."],
];

export const MEDIA_TYPES = Object.keys(SIGNATURES);

/** Every error that it throws has a message for the user. */
export async function readImage(file) {
  const name = file.name.toWellFormed() || "image";
  const refuse = (reason) => {
    throw new Error(`“${name}” ${reason}`);
  };
  const read = (blob) => blob.arrayBuffer().catch(() => refuse("cannot be read. Is it a folder, or was it moved?"));
  const head = String.fromCharCode(...new Uint8Array(await read(file.slice(0, SIGNATURE_BYTES))));
  const type = MEDIA_TYPES.find((type) => SIGNATURES[type].test(head));
  if (!type) {
    const cure = CURES.find(([start, ending]) => start.test(head) || ending.test(name))?.at(-1);
    refuse(head ? (cure ?? "is not a PNG, JPEG, WebP or GIF image.") : "is empty, or is a folder.");
  }
  // A copy, because a browser can no longer read a file that has changed on the disk.
  const blob = new Blob([await read(file)], { type });
  const sides = await measure(blob).catch(() => refuse("is damaged, or too large for this browser to open."));
  return { ...addBlob(blob), name, type, size: blob.size, ...sides };
}

/** Resolves to data URLs by id, for those of the images that the browser still has. */
export async function dataUrlsOf(images) {
  const urls = new Map();
  for (const image of images) {
    const blob = !urls.has(image.id) && (await blobOf(image));
    if (blob) urls.set(image.id, await toDataUrl(blob));
  }
  return urls;
}

/** Those of a turn or a draft. One that an earlier version stored has no list. */
export function imagesOf(message) {
  return Array.isArray(message?.images) ? message.images.filter((image) => image?.id) : [];
}

function measure(blob) {
  const picture = new Image();
  return new Promise((resolve, reject) => {
    picture.onload = () => resolve({ width: picture.naturalWidth, height: picture.naturalHeight });
    picture.onerror = reject;
    picture.src = URL.createObjectURL(blob);
  }).finally(() => URL.revokeObjectURL(picture.src));
}

function toDataUrl(blob) {
  const reader = new FileReader();
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
