// Finds and orders single items. The controls' state is kept in the URL, so Back and links restore it.

const element = (id) => document.getElementById(id);
const state = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");

// Returns the URL's hash with these values set. A list sets several.
function hashWith(values, parameters = new URLSearchParams(state)) {
  for (const [key, value] of Object.entries(values)) {
    parameters.delete(key);
    for (const part of [value].flat()) if (part !== "") parameters.append(key, part);
  }
  return `#${parameters}`;
}

function remember(values) {
  history.replaceState(null, "", hashWith(values, state));
}

// Replaces the options of a select, and selects the first of the `wanted` values that is among them.
function fill(select, options, ...wanted) {
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.value = wanted.find((value) => options.some(([own]) => own === value)) ?? options[0]?.[0];
}

// Returns a text in lower case and without accents.
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
const wordsOf = (text) => folded(text).match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];

// Returns the entries whose titles match a query, by the strictest of these rules that finds any: it is the whole title,
// it is a phrase in the title, all its words are in the title, or it is any part of the title.
// The last word may be unfinished.
function matching(entries, query) {
  const words = wordsOf(query), phrase = words.join(" ");
  const rules = [
    (title) => title === ` ${phrase} `,
    (title) => title.includes(` ${phrase}`),
    (title) => words.every((word, n) => title.includes(n < words.length - 1 ? ` ${word} ` : ` ${word}`)),
  ];
  const titles = entries.map((entry) => ` ${wordsOf(entry.title).join(" ")} `);
  for (const rule of words.length ? rules.slice(words.length > 1 ? 0 : 1) : []) {
    const found = entries.filter((entry, n) => rule(titles[n]));
    if (found.length) return found;
  }
  return entries.filter((entry) => folded(entry.title).includes(folded(query.trim())));
}

// The controls that choose the curve, order, metric, category and search words of one section.
// An entry is an input image, a seed, or a prompt with its images. A stop is a point on a curve.
class Filters {
  constructor(prefix, changed) {
    this.data = JSON.parse(element(`${prefix}data`).textContent);
    this.data.entries.forEach((entry, number) => (entry.number = number));
    this.controls = Object.fromEntries(["series", "order", "metric", "category", "search"].map((id) => [id, element(prefix + id)]));
    this.count = element(`${prefix}count`);
    const { series, order, metric, category, search } = this.controls, { curves, entries, opening } = this.data;
    fill(series, curves.map(({ name }) => [name, name]), state.get(series.id), curves[opening].name);
    this.fillOrders(state.get(order.id), state.get(metric.id));
    const categories = [...new Set(entries.map((entry) => entry.category).filter(Boolean))].sort();
    fill(category, [["", "All"], ...categories.map((name) => [name, name])], state.get(category.id));
    category.parentElement.hidden = !categories.length;
    search.value = state.get(search.id) ?? "";
    for (const [id, control] of Object.entries(this.controls)) {
      control.addEventListener("input", () => {
        if (id === "series") this.fillOrders(order.value, metric.value);
        changed(id);
      });
    }
  }

  get curve() {
    return this.data.curves[this.controls.series.selectedIndex];
  }

  // The curve's stops, after its reference if that is not among them.
  get points() {
    const { stops, reference } = this.curve;
    return stops.some((stop) => stop.row === reference.row) ? stops : [reference, ...stops];
  }

  // The entries that any stop of the curve has.
  get entries() {
    return this.data.entries.filter((entry) => this.curve.stops.some((stop) => stop.row in entry.items[0]));
  }

  // The stop whose changes order the entries, or undefined if they are ordered by id.
  get orderedBy() {
    return this.curve.stops.find((stop) => this.changesAt(stop) && stop.value === this.controls.order.value.slice("gain ".length));
  }

  get values() {
    return Object.fromEntries(Object.values(this.controls).map((control) => [control.id, control.value]));
  }

  changesAt(stop) {
    return stop?.changes[this.controls.metric.value];
  }

  // Returns an entry's change at a stop as text, such as "Helped by lam=1.3: pq +2.10", or an empty string.
  changeText(entry, stop) {
    const [text, rank] = this.changesAt(stop)?.entries[entry.number] ?? [];
    return text ? `${rank > 0 ? "Helped" : rank < 0 ? "Hurt" : "Unchanged"} by ${stop.name}: ${text}` : "";
  }

  fillOrders(wantedOrder, wantedMetric) {
    const { stops, featured, metrics } = this.curve, { order, metric } = this.controls;
    fill(metric, metrics.map((name) => [name, name]), wantedMetric);
    metric.parentElement.hidden = metrics.length < 2;
    const options = stops.filter((stop) => this.changesAt(stop)).flatMap(({ value, name }) => [
      [`gain ${value}`, `Most helped by ${name}`],
      [`loss ${value}`, `Most hurt by ${name}`],
    ]);
    const { helped, hurt } = this.changesAt(stops[featured]) ?? {};
    const usual = helped || hurt ? `${helped ? "gain" : "loss"} ${stops[featured].value}` : "id";
    fill(order, [...options, ["id", "All, by id"]], wantedOrder, usual);
    order.parentElement.hidden = !options.length;
  }

  // Returns the entries to list, in order, each with its label. Also updates the line that counts them.
  // An order lists only the entries that were helped, or hurt. A search and a link, to `linkedId`, find the others too.
  listed(linkedId) {
    const { order, category, search } = this.controls, changes = this.changesAt(this.orderedBy);
    const sign = order.value.startsWith("gain") ? 1 : -1, isSearching = search.value.trim() !== "";
    const inCategory = this.entries.filter((entry) => ["", entry.category].includes(category.value));
    const found = (isSearching ? matching(inCategory, search.value) : inCategory).map((entry) => {
      const [text, signedRank] = changes?.entries[entry.number] ?? [], rank = sign * signedRank > 0 ? sign * signedRank : Infinity;
      const remark = !changes ? "" : !text ? " (no score to compare)" : rank < Infinity ? ` (${text})` : ` (not ${sign > 0 ? "helped" : "hurt"}: ${text})`;
      return { entry, rank, label: `${rank < Infinity ? `${rank}. ` : ""}${entry.title}${remark}` };
    });
    const listed = found.filter(({ entry, rank }) => !changes || rank < Infinity || isSearching || entry.id === linkedId);
    this.describe(changes, listed.length, linkedId);
    return listed.sort((one, other) => (one.rank === other.rank ? 0 : one.rank - other.rank));
  }

  describe(changes, listed, linkedId) {
    const { entries, total, noun, rows, curves } = this.data, { reference } = this.curve, number = (count) => count.toLocaleString("en");
    const which = curves.some((curve) => curve.metrics.length) ? "those that changed most. Their numbers are ranks among all" : "the first";
    this.count.textContent = [
      linkedId && !entries.some((entry) => entry.id === linkedId) ? `The link is to ${linkedId}, which this page does not hold.` : "",
      changes ? `Against ${reference.name}, ${this.orderedBy.name} helped ${number(changes.helped)} ${noun} and hurt ${number(changes.hurt)}.` : "",
      entries.length < total ? `This page holds ${entries.length} of ${number(total)} ${noun}: ${which}.` : total > 1 ? `This page holds all ${total} ${noun}.` : "",
      listed < entries.length ? `${listed} listed.` : "",
      rows[reference.row].seed,
    ].filter(Boolean).join(" ");
  }
}
