// Finds, orders and shows single items. The controls' state is kept in the URL, so Back and links restore it.

const element = (id) => document.getElementById(id);
const titleOf = (name) => (name === "truth" ? "Ground truth" : name.charAt(0).toUpperCase() + name.slice(1));
const state = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");

function remember(values) {
  for (const [id, value] of Object.entries(values)) state.set(id, value);
  history.replaceState(null, "", `#${state}`);
}

// Replaces the options of a select, and selects the first of the `wanted` values that is among them.
function fill(select, options, ...wanted) {
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.value = wanted.find((value) => options.some(([own]) => `${own}` === `${value}`)) ?? options[0]?.[0];
}

// The controls that choose the curve, order, category and search words of one section.
class Filters {
  constructor(prefix, changed) {
    this.data = JSON.parse(element(`${prefix}data`).textContent);
    this.controls = Object.fromEntries(["series", "order", "category", "search"].map((id) => [id, element(prefix + id)]));
    this.count = element(`${prefix}count`);
    const { series, order, category, search } = this.controls, { curves, items } = this.data;
    const winner = curves.findIndex((curve) => curve.stops.some((stop) => stop.best));
    fill(series, curves.map((curve, number) => [number, curve.name]), state.get(series.id), winner);
    this.fillOrders(state.get(order.id));
    const categories = [...new Set(items.map((item) => item.category).filter(Boolean))].sort();
    fill(category, [["", "All"], ...categories.map((name) => [name, name])], state.get(category.id));
    category.parentElement.hidden = !categories.length;
    search.value = state.get(search.id) ?? "";
    for (const [id, control] of Object.entries(this.controls)) {
      control.addEventListener("input", () => {
        if (id === "series") this.fillOrders(order.value);
        changed(id);
      });
    }
  }

  get curve() {
    return this.data.curves[this.controls.series.value];
  }

  // The stop (a point on the curve) whose changes order the items, or undefined if they are ordered by id.
  get orderedBy() {
    return this.curve.stops.find((stop) => stop.changes && stop.value === this.controls.order.value.slice("gain ".length));
  }

  get values() {
    return Object.fromEntries(Object.values(this.controls).map((control) => [control.id, control.value]));
  }

  fillOrders(wanted) {
    const { axis, stops, featured } = this.curve;
    const options = stops.filter((stop) => stop.changes).flatMap(({ value }) => [
      [`gain ${value}`, `Most helped by ${axis}=${value}`],
      [`loss ${value}`, `Most hurt by ${axis}=${value}`],
    ]);
    fill(this.controls.order, [...options, ["id", "By id"]], wanted, `gain ${stops[featured]?.value}`);
    this.controls.order.parentElement.hidden = !options.length;
  }

  // Returns the items that pass the filters, in order, each with its number and its rank among all of the sweep's items.
  // Also updates the line that counts them.
  listed() {
    const { items, total, noun, rows } = this.data, { order, category, search } = this.controls;
    const stop = this.orderedBy, words = search.value.toLowerCase().split(/\s+/);
    const entries = items.map((item, number) => {
      const [change, gain, loss] = stop?.changes[number] ?? [];
      const rank = order.value.startsWith("gain") ? gain : loss;
      const label = rank ? `${rank}. ${item.title} (${stop.metric} ${change})` : item.title + (stop ? " (no score to compare)" : "");
      return { item, number, label, rank: rank ?? total + 1 };
    });
    const found = entries
      .filter(({ item }) => ["", item.category].includes(category.value) && words.every((word) => item.title.toLowerCase().includes(word)))
      .sort((one, other) => one.rank - other.rank);
    const some = `${items.length} of ${total.toLocaleString("en")} ${noun}`;
    const which = this.data.curves.some((curve) => curve.featured !== null) ? ": those helped and hurt most. A number is the rank among all" : ": the first";
    this.count.textContent = [
      items.length < total ? `This page holds ${some}${which}.` : total > 1 ? `This page holds all ${total} ${noun}.` : "",
      found.length < items.length ? `${found.length} found.` : "",
      stop ? `Changes are from ${rows[this.curve.reference].name}.` : "",
      rows[this.curve.reference].seed,
    ].filter(Boolean).join(" ");
    return found;
  }
}

// Sets up the section that shows one input image at a time, with a slider over the points of a curve.
function photoViewer() {
  const [photo, slider] = [element("photo"), element("slider")];
  const filters = new Filters("", changed), { items, rows, texts } = filters.data;
  let latest = 0, stop;

  // Moves the slider to the stop with this value or the nearest number, or else to the stop that orders the items.
  function slideTo(value) {
    const { stops } = filters.curve, gap = (other) => (other.value === value ? -1 : Math.abs(other.value - value));
    const nearest = stops.filter((other) => !Number.isNaN(gap(other))).sort((one, other) => gap(one) - gap(other))[0];
    slider.max = stops.length - 1;
    slider.value = Math.max(0, stops.indexOf(nearest ?? filters.orderedBy));
  }

  function list(...wanted) {
    fill(photo, filters.listed().map(({ number, label }) => [number, label]), ...wanted);
  }

  function changed(id) {
    if (id === "series") slideTo(slider.ariaLabel === filters.curve.axis ? stop.value : undefined);
    if (id === "order" && filters.orderedBy) slideTo(filters.orderedBy.value);
    list(id === "order" ? null : photo.value);
    showAndRemember();
  }

  function nameOf(row) {
    const { axis, stops } = filters.curve, own = stops.find((one) => one.row === row);
    return own ? `${axis}=${own.value}` : rows[row].name;
  }

  // Returns the figures of an item at the slider's point, after the reference's prediction for comparison.
  // If the slider is at the reference, the comparison is with the point that orders the items.
  function figures(item, view) {
    const { reference } = filters.curve, other = stop.row === reference ? filters.orderedBy?.row : reference, before = item.views[other];
    const [prediction, ...others] = view.panels, seen = texts[view.photo];
    return Promise.all([
      ...(before ? [panelFigure("other", `At ${nameOf(other)}:`, { ...before.panels[0], caption: null }, texts[before.photo], texts)] : []),
      panelFigure("prediction", `At ${nameOf(stop.row)}.`, prediction, seen, texts),
      ...others.map((panel) => panelFigure(panel.name, `${titleOf(panel.name)}.`, panel, seen, texts)),
      panelFigure("picture", "What the model saw.", { picture: view.photo }, seen, texts),
    ]).then((all) => {
      if (before) all[0].lastChild.append(before.text);
      return all;
    });
  }

  async function show() {
    const turn = ++latest, { axis, stops } = filters.curve;
    stop = stops[slider.value];
    element("value").textContent = slider.ariaValueText = `${axis} = ${stop.value}`;
    slider.ariaLabel = axis;
    const item = items[photo.value], view = item?.views[stop.row], change = stop.changes?.[photo.value];
    const shown = view ? await figures(item, view) : [];
    if (turn !== latest) return;
    element("panels").replaceChildren(...shown);
    const nothing = item ? "This photo is not among this point's items." : "No photo fits the search.";
    element("outcome").textContent = view ? `${item.title}: ${view.text}${change ? `; change in ${stop.metric} ${change[0]}` : ""}` : nothing;
    document.body.dataset.shown = `${photo.selectedIndex} ${stop.row}`;
  }

  function showAndRemember() {
    show();
    remember({ ...filters.values, photo: photo.value, slider: stop.value });
  }

  for (const [id, by] of [["previous", -1], ["next", 1]]) {
    element(id).addEventListener("click", () => {
      photo.selectedIndex = (photo.selectedIndex + by + photo.length) % photo.length;
      showAndRemember();
    });
  }
  for (const control of [photo, slider]) control.addEventListener("input", showAndRemember);
  const { stops, reference } = filters.curve;
  slideTo(state.get("slider") ?? (stops.find((one) => one.best) ?? stops.find((one) => one.row === reference))?.value);
  list(state.get("photo"));
  show();
}

// Sets up the section that shows each prompt or seed as a row of generated images, one for each point.
function pictureStrips() {
  const filters = new Filters("pictures-", changed), { rows, texts } = filters.data;

  function cell(item, stop) {
    const view = item.views[stop.row], name = `${filters.curve.axis}=${stop.value}`;
    const caption = make("figcaption", {}, make("b", {}, name), " ", view?.text ?? "");
    if (!view?.panels) {
      const why = view ? "Blanked by the safety checker" : "Not among this point's items";
      return make("figure", {}, make("div", { className: "blanked" }, why), caption);
    }
    const image = make("img", { src: texts[view.panels[0].picture], alt: `${item.title}, at ${name}` });
    image.addEventListener("load", () => image.classList.toggle("small", image.naturalWidth <= 64));
    if (view.reasoning.length) {
      const paragraphs = view.reasoning.map(([turn, text]) => make("p", {}, make("b", {}, `${turn}:`), " ", text));
      caption.append(make("details", {}, make("summary", {}, `Reasoning of ${rows[stop.row].judge}`), ...paragraphs));
    }
    return make("figure", {}, image, caption);
  }

  function show() {
    const { stops } = filters.curve;
    const strips = filters.listed().map(({ item, label }) => {
      const heading = make("h3", {}, label, " ", make("span", { className: "quiet" }, item.category));
      return make("article", {}, heading, make("div", { className: "pictures" }, ...stops.map((stop) => cell(item, stop))));
    });
    element("strips").style.setProperty("--columns", stops.length);
    element("strips").replaceChildren(...strips);
  }

  function changed() {
    show();
    remember(filters.values);
  }

  show();
}

// Links within the page scroll without changing the URL, which holds the controls' state.
for (const link of document.querySelectorAll("nav > a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  });
}
addEventListener("hashchange", () => location.reload());
if (element("photos")) photoViewer();
if (element("pictures")) pictureStrips();
