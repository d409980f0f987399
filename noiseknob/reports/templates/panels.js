"use strict";
// Draws the panels that reports/viewer.py encodes.

const OPACITY = { t: 0.75, p: 0.75, i: 0.25 }; // Matched, plain and ignored.
// False and missed segments have two tones of their own, so that they stand out whatever the segment's colour.
const PATTERNS = {
  f: (x, y) => ((x + y) % 12 < 6 ? [210, 0, 0] : [255, 255, 255]),
  m: (x, y) => ((Math.floor(x / 6) + Math.floor(y / 6)) % 2 ? [255, 225, 0] : [20, 20, 20]),
};
const CANVAS_SIDE = 384;

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Returns an image element once it is decoded.
async function loaded(address, alt) {
  const image = make("img", { src: address, alt });
  await image.decode();
  image.classList.toggle("small", image.naturalWidth <= 128);
  return image;
}

// Decodes a region map: base64, then zlib, then each row XOR the one above.
async function inflated(text, width, height) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const map = new { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }[buffer.byteLength / (width * height)](buffer);
  for (let at = width; at < map.length; at++) map[at] ^= map[at - width];
  return map;
}

// Returns for each region the index of the pixel that is farthest from its border.
function middles(map, width) {
  const depth = new Uint16Array(map.length), deepest = new Map();
  const beside = (at, step) => {
    const wraps = Math.abs(step) === 1 && Math.floor((at + step) / width) !== Math.floor(at / width);
    return !wraps && map[at + step] === map[at] ? depth[at + step] : 0;
  };
  for (let at = 0; at < map.length; at++) depth[at] = 1 + Math.min(beside(at, -1), beside(at, -width));
  for (let at = map.length - 1; at >= 0; at--) {
    depth[at] = Math.min(depth[at], 1 + beside(at, 1), 1 + beside(at, width));
    if (depth[at] > (depth[deepest.get(map[at])] ?? 0)) deepest.set(map[at], at);
  }
  return deepest;
}

function writeLabels(context, labels, map, width, zoom) {
  Object.assign(context, { font: "bold 17px system-ui, sans-serif", textAlign: "center", textBaseline: "middle", lineWidth: 4, lineJoin: "round", fillStyle: "#fff" });
  const inside = (value, margin, size) => Math.min(Math.max(value, margin), size - margin);
  for (const [number, at] of middles(map, width)) {
    const x = inside(((at % width) + 0.5) * zoom, 26, context.canvas.width);
    const y = inside((Math.floor(at / width) + 0.5) * zoom, 10, context.canvas.height);
    context.strokeText(labels[number - 1] ?? "", x, y);
    context.fillText(labels[number - 1] ?? "", x, y);
  }
}

// Returns a canvas of the input image in grey, with each region in its colour or its mark's pattern.
async function painted(photo, panel, texts) {
  const [width, height] = [photo.naturalWidth, photo.naturalHeight];
  const map = await inflated(texts[panel.map], width, height), marks = texts[panel.marks];
  const colours = (texts[panel.colours].match(/.{6}/g) ?? []).map((hex) => hex.match(/../g).map((byte) => parseInt(byte, 16)));
  const zoom = Math.ceil(CANVAS_SIDE / Math.max(width, height));
  const canvas = make("canvas", { width: width * zoom, height: height * zoom, role: "img" });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.imageSmoothingEnabled = false;
  context.drawImage(photo, 0, 0, canvas.width, canvas.height);
  const image = context.getImageData(0, 0, canvas.width, canvas.height), pixels = image.data;
  const at = (x, y) => map[Math.min(height - 1, Math.floor(y / zoom)) * width + Math.min(width - 1, Math.floor(x / zoom))];
  for (let y = 0, offset = 0; y < canvas.height; y++) {
    for (let x = 0; x < canvas.width; x++, offset += 4) {
      const number = at(x, y), mark = marks[number - 1];
      let colour = colours[number - 1] ?? [0, 0, 0], opacity = OPACITY[mark] ?? 0.35;
      if (number !== at(x + 1, y) || number !== at(x, y + 1)) [colour, opacity] = [[255, 255, 255], 0.9];
      else if (mark in PATTERNS) [colour, opacity] = [PATTERNS[mark](x, y), 0.9];
      const grey = (pixels[offset] + pixels[offset + 1] + pixels[offset + 2]) / 3;
      for (let c = 0; c < 3; c++) pixels[offset + c] = grey * (1 - opacity) + colour[c] * opacity;
    }
  }
  context.putImageData(image, 0, 0);
  if (texts[panel.labels]) writeLabels(context, texts[panel.labels].split("\n"), map, width, zoom);
  return canvas;
}

// Returns the elements that explain a panel's colours: its colour bar and its legend, where it has them.
function colourKeys(panel, texts) {
  const keys = [];
  if ("bar" in panel) {
    const { colours, ticks } = JSON.parse(texts[panel.bar]);
    const bar = make("div", { className: "bar" }, ...ticks.map((tick) => make("span", {}, tick)));
    bar.style.backgroundImage = `linear-gradient(to right, ${colours})`;
    keys.push(bar);
  }
  if ("legend" in panel) {
    const entries = JSON.parse(texts[panel.legend]).map(([name, colour]) => make("li", { style: `--colour: ${colour}` }, name));
    keys.push(make("ul", { className: "legend" }, ...entries));
  }
  return keys;
}

// Returns a panel as an image, or as a canvas with its regions over the input image `photo`.
async function panelPicture(panel, photo, texts) {
  return "map" in panel ? painted(await loaded(photo, ""), panel, texts) : loaded(texts[panel.picture], "");
}

async function panelFigure(id, title, panel, photo, texts) {
  const picture = Object.assign(await panelPicture(panel, photo, texts), { id, alt: title, ariaLabel: title });
  return make("figure", {}, picture, ...colourKeys(panel, texts), make("figcaption", {}, make("b", {}, title), " ", texts[panel.caption] ?? ""));
}
