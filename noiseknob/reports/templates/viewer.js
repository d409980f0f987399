// Shows single items: an input image with a slider over the points, or generated images side by side.

const titleOf = (name) => (name === "truth" ? "Ground truth" : name.charAt(0).toUpperCase() + name.slice(1));

// Sets up the section that shows one input image at a time, with a slider over the points of a curve.
function photoViewer() {
  const [photo, slider, include] = ["photo", "slider", "include"].map(element);
  const filters = new Filters("", changed), { texts } = filters.data;
  const current = () => filters.entries.find((entry) => entry.id === photo.value);
  const builder = new FigureBuilder("", filters, figureOf, () => [current()].filter(Boolean));
  let latest = 0, stop;

  // Moves the slider to the stop with this value or the nearest number, or else to the featured stop.
  function slideTo(value) {
    const { stops, featured } = filters.curve, gap = (other) => (other.value === value ? -1 : Math.abs(other.value - value));
    const nearest = stops.filter((other) => !Number.isNaN(gap(other))).sort((one, other) => gap(one) - gap(other))[0];
    slider.max = stops.length - 1;
    slider.value = stops.indexOf(nearest ?? filters.orderedBy ?? stops[featured]);
  }

  function list(wanted, linkedId) {
    fill(photo, filters.listed(linkedId).map(({ entry, label }) => [entry.id, label]), wanted);
  }

  function changed(id) {
    if (id === "series") {
      slideTo(slider.ariaLabel === filters.curve.axis ? stop.value : undefined);
      builder.listPoints();
    }
    if (id === "order" && filters.orderedBy) slideTo(filters.orderedBy.value);
    list(["order", "metric"].includes(id) ? null : photo.value);
    showAndRemember();
  }

  // Returns the figures of an item at the slider's point, after the reference's prediction for comparison.
  // If the slider is at the reference, the comparison is with the point that orders the items.
  async function figures(views) {
    const { reference } = filters.curve, view = views[stop.row], [prediction, ...others] = view.panels, seen = texts[view.photo];
    const other = stop.row === reference.row ? filters.orderedBy : reference, before = views[other?.row];
    const all = await Promise.all([
      ...(before ? [panelFigure("other", `At ${other.name}:`, { ...before.panels[0], caption: null }, texts[before.photo], texts)] : []),
      panelFigure("prediction", `At ${stop.name}.`, prediction, seen, texts),
      ...others.map((panel) => panelFigure(panel.name, `${titleOf(panel.name)}.`, panel, seen, texts)),
      panelFigure("picture", "What the model saw.", { picture: view.photo }, seen, texts),
    ]);
    if (before) all[0].lastChild.append(before.text);
    return all;
  }

  async function figureOf(entries, points) {
    const picture = (view, panel) => (panel ? panelPicture(panel, texts[view.photo], texts) : "");
    const truthOf = (view) => view?.panels.find((panel) => panel.name === "truth");
    const hasTruth = entries.some((entry) => truthOf(entry.items[0][stop.row]));
    const rows = entries.map(async (entry) => {
      const [views] = entry.items, view = views[stop.row];
      const predictions = points.map(({ row }) => picture(views[row], views[row]?.panels[0]));
      const cells = [picture(view, view && { picture: view.photo }), ...predictions, ...(hasTruth ? [picture(view, truthOf(view))] : [])];
      return { title: entry.title, note: filters.changeText(entry, filters.orderedBy ?? stop), cells: await Promise.all(cells) };
    });
    return { columns: ["Input", ...points.map((point) => point.name), ...(hasTruth ? ["Ground truth"] : [])], rows: await Promise.all(rows) };
  }

  const position = () => ({ ...filters.values, photo: photo.value, slider: stop.value, at: "photos" });

  async function show() {
    const turn = ++latest, { axis, stops } = filters.curve, entry = current();
    stop = stops[slider.value];
    element("value").textContent = slider.ariaValueText = `${axis} = ${stop.value}`;
    slider.ariaLabel = axis;
    element("link").href = hashWith(position());
    include.checked = builder.chosen.has(photo.value);
    const view = entry?.items[0][stop.row], shown = view ? await figures(entry.items[0]) : [];
    if (turn !== latest) return;
    element("panels").replaceChildren(...shown);
    const nothing = entry ? "This photo is not among this point's items." : "No photo fits this order and search.";
    element("outcome").textContent = view ? [`${entry.title}: ${view.text}`, filters.changeText(entry, stop)].filter(Boolean).join(". ") : nothing;
    document.body.dataset.shown = `${photo.selectedIndex} ${stop.row}`;
  }

  function showAndRemember() {
    show();
    remember(position());
  }

  for (const [id, by] of [["previous", -1], ["next", 1]]) {
    element(id).addEventListener("click", () => {
      photo.selectedIndex = (photo.selectedIndex + by + photo.length) % photo.length;
      showAndRemember();
    });
  }
  for (const control of [photo, slider]) control.addEventListener("input", showAndRemember);
  include.addEventListener("input", () => current() && builder.choose(current(), include.checked));
  slideTo(state.get("slider") ?? undefined);
  list(state.get("photo"), state.get("photo"));
  return show();
}

// Sets up the section that shows each prompt or seed as rows of generated images, with a column for each point.
function pictureStrips() {
  const filters = new Filters("pictures-", changed), { rows, texts } = filters.data;
  const builder = new FigureBuilder("pictures-", filters, figureOf, () => listed.slice(0, 4).map(({ entry }) => entry));
  const whyNone = (view) => (view ? "Blanked by the safety checker" : "Not among this point's items");
  let listed;

  function cell(entry, view, point) {
    const caption = make("figcaption", {}, make("b", {}, point.name), " ", view?.text ?? "");
    if (!view?.panels) return make("figure", {}, make("div", { className: "blanked" }, whyNone(view)), caption);
    const image = make("img", { src: texts[view.panels[0].picture], alt: `${entry.title}, at ${point.name}` });
    image.addEventListener("load", () => image.classList.toggle("small", image.naturalWidth <= 64));
    return make("figure", {}, image, caption);
  }

  // Returns the judge's reasoning on a row of images, across the page's whole width. The list is empty if there is none.
  function reasoning(views) {
    const judged = filters.points.filter(({ row }) => views[row]?.reasoning.length);
    const blocks = judged.map(({ row, name }) => {
      const paragraphs = views[row].reasoning.map(([turn, text]) => make("p", {}, make("b", {}, `${turn}:`), " ", text));
      return make("div", {}, make("h4", {}, name), ...paragraphs);
    });
    const judges = [...new Set(judged.map(({ row }) => rows[row].judge))].join(" and ");
    return judged.length ? [make("details", {}, make("summary", {}, `Reasoning of ${judges}`), make("div", { className: "reasoning" }, ...blocks))] : [];
  }

  function strip({ entry, label }) {
    const box = make("input", { type: "checkbox", checked: builder.chosen.has(entry.id) });
    box.addEventListener("input", () => builder.choose(entry, box.checked));
    const link = make("a", { href: hashWith({ ...filters.values, prompt: entry.id, at: "linked" }) }, "Link");
    const some = entry.items.length < entry.images ? `The first ${entry.items.length} of ${entry.images} images.` : "";
    const tools = make("div", { className: "tools quiet" }, make("span", {}, entry.category), make("span", {}, some), make("label", {}, box, "Add to figure"), link);
    const images = entry.items.flatMap((views) => [
      make("div", { className: "pictures" }, ...filters.points.map((point) => cell(entry, views[point.row], point))),
      ...reasoning(views),
    ]);
    const isLinked = entry.id === state.get("prompt");
    return make("article", isLinked ? { id: "linked", tabIndex: -1 } : {}, make("header", {}, make("h3", {}, label), tools), ...images);
  }

  async function figureOf(entries, points) {
    const picture = (view) => (view?.panels ? panelPicture(view.panels[0], null, texts) : view ? "Blanked" : "");
    const strips = entries.flatMap((entry) => entry.items.map(async (views, n) => ({
      title: n ? "" : entry.title,
      note: n ? "" : filters.changeText(entry, filters.orderedBy),
      cells: await Promise.all(points.map(({ row }) => picture(views[row]))),
    })));
    return { columns: points.map((point) => point.name), rows: await Promise.all(strips) };
  }

  function show() {
    listed = filters.listed(state.get("prompt"));
    element("strips").style.setProperty("--columns", filters.points.length);
    element("strips").replaceChildren(...listed.map(strip));
  }

  function changed(id) {
    if (id === "series") builder.listPoints();
    remember({ ...filters.values, prompt: "", at: "pictures" });
    show();
  }

  show();
}

function goTo(target) {
  target?.focus({ preventScroll: true });
  target?.scrollIntoView();
}

// Scrolls to the section or prompt that the URL names. charts.js calls it again, since drawing the charts moves both.
function goToLinked() {
  if (state.has("at")) goTo(element(state.get("at")) ?? element("pictures"));
}

// Links within the page keep the rest of the URL, which holds the controls' state.
for (const link of document.querySelectorAll("nav > a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    remember({ at: link.hash.slice(1) });
    goTo(document.querySelector(link.hash));
  });
}
addEventListener("hashchange", () => location.reload());
if (state.has("at")) history.scrollRestoration = "manual";
if (element("pictures")) pictureStrips();
const viewerReady = Promise.resolve(element("photos") && photoViewer()).then(goToLinked);
