"use strict";
const element = (id) => document.getElementById(id);
const { photos, series } = JSON.parse(element("data").textContent);
const OPACITY = { matched: 0.75, plain: 0.75, false: 0.6, missed: 0.45, ignored: 0.25 };
let latest = 0;

async function inflate(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint16Array(await new Response(stream).arrayBuffer());
}

// The photo in grey, with each segment in its colour and its mark as a pattern.
function paint(canvas, picture, [width, height], map, colours, marks) {
  const zoom = Math.ceil(384 / Math.max(width, height));
  [canvas.width, canvas.height] = [width * zoom, height * zoom];
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.imageSmoothingEnabled = false;
  context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  const image = context.getImageData(0, 0, canvas.width, canvas.height);
  const pixels = image.data;
  const at = (x, y) => map[Math.min(height - 1, Math.floor(y / zoom)) * width + Math.min(width - 1, Math.floor(x / zoom))];
  for (let y = 0, offset = 0; y < canvas.height; y++) {
    for (let x = 0; x < canvas.width; x++, offset += 4) {
      const index = at(x, y), mark = marks[index - 1];
      let colour = colours[index - 1] ?? [0, 0, 0], opacity = OPACITY[mark] ?? 0.35;
      if (index !== at(x + 1, y) || index !== at(x, y + 1)) [colour, opacity] = [[255, 255, 255], 0.9];
      else if (mark === "false" && (x + y) % 9 < 3) [colour, opacity] = [[200, 0, 0], 1];
      else if (mark === "missed" && ((x >> 2) + (y >> 2)) % 2) [colour, opacity] = [[255, 230, 0], 1];
      const grey = (pixels[offset] + pixels[offset + 1] + pixels[offset + 2]) / 3;
      for (let c = 0; c < 3; c++) pixels[offset + c] = grey * (1 - opacity) + colour[c] * opacity;
    }
  }
  context.putImageData(image, 0, 0);
}

async function show() {
  const turn = ++latest;
  const photo = photos[element("photo").selectedIndex], curve = series[element("series").selectedIndex];
  element("slider").max = curve.stops.length - 1;
  const [value, row] = curve.stops[element("slider").value], view = photo.views[row];
  element("value").textContent = `${curve.knob} = ${value}`;
  document.querySelector(".panels").style.visibility = view ? "" : "hidden";
  if (!view) {
    element("outcome").textContent = "This photo is not among this point's items.";
    return;
  }
  const picture = new Image();
  picture.src = photo.pictures[view.haze];
  const [predicted, truth] = await Promise.all([inflate(view.prediction.map), photo.truth && inflate(photo.truth.map), picture.decode()]);
  if (turn !== latest) return;
  element("picture").src = picture.src;
  element("picture").classList.toggle("small", photo.size[0] <= 128);
  paint(element("prediction"), picture, photo.size, predicted, view.prediction.colours, view.prediction.marks);
  element("truth-panel").hidden = !truth;
  if (truth) paint(element("truth"), picture, photo.size, truth, photo.truth.colours, view.trueMarks);
  element("outcome").textContent = view.text;
  document.body.dataset.shown = `${element("photo").selectedIndex} ${row}`;
}

function step(by) {
  element("photo").selectedIndex = (element("photo").selectedIndex + by + photos.length) % photos.length;
  show();
}

photos.forEach((photo, rank) => element("photo").add(new Option(`${rank + 1}. ${photo.id}`)));
series.forEach((curve) => element("series").add(new Option(curve.name)));
element("slider").max = series[0].stops.length - 1;
element("slider").value = Math.max(0, series[0].stops.findIndex(([value]) => value === 1));
for (const id of ["photo", "series", "slider"]) element(id).addEventListener("input", show);
element("previous").addEventListener("click", () => step(-1));
element("next").addEventListener("click", () => step(1));
show();
