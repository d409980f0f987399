// Builds a figure for a paper from the items and points that the reader chose, as SVG or PNG.

const CELL = 256, GAP = 6, LABEL_WIDTH = 190, FONT_SIZE = 16, LINE_HEIGHT = 20;
const FONT = "Helvetica, Arial, sans-serif";

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Breaks a text into at most so many lines of this width.
function linesOf(text, width, most) {
  const context = make("canvas").getContext("2d"), lines = [""];
  context.font = `${FONT_SIZE}px ${FONT}`;
  const fits = (line) => context.measureText(line.trimEnd()).width <= width;
  for (const word of text.match(/\S+\s*/g) ?? []) {
    for (const part of fits(word) ? [word] : word) { // A word that is too long for a line is broken anywhere.
      if (!fits(lines.at(-1) + part)) lines.push("");
      lines[lines.length - 1] += part;
    }
  }
  return lines.length > most ? [...lines.slice(0, most - 1), `${lines[most - 1].trimEnd().slice(0, -1)}…`] : lines;
}

function textBlock(lines, x, middle, anchor) {
  const top = middle - ((lines.length - 1) * LINE_HEIGHT) / 2;
  return lines.map((line, n) => svg("text", { x, y: top + n * LINE_HEIGHT, "text-anchor": anchor, "dominant-baseline": "middle" }, line));
}

// Returns an SVG element. Each row has a `title`, a `note`, and in `cells` an image, a canvas or a text for each column.
function figureSvg(columns, rows) {
  const headings = columns.map((column) => linesOf(column, CELL, 3)), parts = [];
  const left = (column) => LABEL_WIDTH + column * (CELL + GAP);
  let top = Math.max(...headings.map((lines) => lines.length)) * LINE_HEIGHT + GAP;
  headings.forEach((lines, column) => parts.push(...textBlock(lines, left(column) + CELL / 2, top / 2, "middle")));
  for (const { title, note, cells } of rows) {
    const shapes = cells.filter((cell) => typeof cell !== "string").map((cell) => (cell.naturalHeight ?? cell.height) / (cell.naturalWidth ?? cell.width));
    const lines = [...linesOf(title, LABEL_WIDTH - 2 * GAP, 7), ...linesOf(note, LABEL_WIDTH - 2 * GAP, 3)].filter(Boolean);
    const height = Math.max(lines.length * LINE_HEIGHT, ...shapes.map((shape) => Math.round(CELL * Math.min(shape, 1.5))));
    parts.push(...textBlock(lines, LABEL_WIDTH - GAP, top + height / 2, "end"));
    cells.forEach((cell, column) => {
      if (typeof cell === "string") return parts.push(...textBlock([cell], left(column) + CELL / 2, top + height / 2, "middle"));
      const style = cell.classList.contains("small") ? "image-rendering: pixelated" : "";
      parts.push(svg("image", { x: left(column), y: top, width: CELL, height, style, href: cell.src ?? cell.toDataURL() }));
    });
    top += height + GAP;
  }
  const size = { width: left(columns.length), height: top };
  return svg("svg", { ...size, "font-family": FONT, "font-size": FONT_SIZE }, svg("rect", { ...size, fill: "#fff" }), ...parts);
}

async function downloadFigure(figure, format) {
  let blob = new Blob([new XMLSerializer().serializeToString(figure)], { type: "image/svg+xml" });
  if (format === "png") {
    const image = await loaded(URL.createObjectURL(blob), "");
    const scale = Math.min(2, 16000 / Math.max(image.width, image.height)); // Browsers limit a canvas's size.
    const canvas = make("canvas", { width: image.width * scale, height: image.height * scale });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    blob = await new Promise((resolve) => canvas.toBlob(resolve));
  }
  make("a", { href: URL.createObjectURL(blob), download: `examples.${format}` }).click();
}

// The controls of one section that choose a figure's items and points, and download it.
// `build(entries, points)` returns its columns and rows. `shown()` returns the entries to take if none is chosen.
class FigureBuilder {
  constructor(prefix, filters, build, shown) {
    Object.assign(this, { prefix, filters });
    this.chosen = new Set(state.getAll(`${prefix}chosen`));
    for (const button of element(`${prefix}figure`).querySelectorAll("button")) {
      button.addEventListener("click", async () => {
        const points = this.points.filter((point, n) => this.boxes[n].checked);
        const { columns, rows } = await build(this.entries.length ? this.entries : shown(), points);
        if (columns.length && rows.length) await downloadFigure(figureSvg(columns, rows), button.value);
      });
    }
    this.listPoints();
  }

  // The chosen entries that the current curve has, in the order of choosing.
  get entries() {
    return [...this.chosen].flatMap((id) => this.filters.entries.filter((entry) => entry.id === id));
  }

  // Offers the points of the current curve. On a long curve, only the reference and the featured point start checked.
  listPoints() {
    const { points, curve } = this.filters, main = [curve.reference.row, curve.stops[curve.featured].row];
    this.points = points;
    this.boxes = points.map((point) => make("input", { type: "checkbox", checked: points.length <= 5 || main.includes(point.row) }));
    element(`${this.prefix}points`).replaceChildren(...points.map((point, n) => make("label", {}, this.boxes[n], point.name)));
    this.count();
  }

  choose(entry, isChosen) {
    this.chosen[isChosen ? "add" : "delete"](entry.id);
    remember({ [`${this.prefix}chosen`]: [...this.chosen] });
    this.count();
  }

  count() {
    element(`${this.prefix}chosen`).textContent = this.entries.length || "None";
  }
}
