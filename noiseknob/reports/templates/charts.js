"use strict";
// Draws the charts of reports/charts.py with plotly.js.

const DASHES = { solid: "solid", dashed: "dash", dotted: "dot" };
const SYMBOLS = { circle: "circle", square: "square", diamond: "diamond-open" };
const PAPER_WIDTH = { usual: 480, wide: 720 };
const LABELLED_HEIGHT = 460; // reports/page.py places the labels of points for this height.
const TOUCH = matchMedia("(pointer: coarse)").matches; // On a touch screen, dragging must scroll the page and not zoom.

// Escapes a text, since plotly.js interprets HTML tags in all of them.
const plain = (text) => (typeof text === "string" ? text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("\n", "<br>") : text);

function errorBars(trace) {
  const reach = (ends) => ends.map((end, n) => (end === null ? null : Math.abs(end - trace.y[n])));
  return { visible: trace.low.length > 0, array: reach(trace.high), arrayminus: reach(trace.low), thickness: 1.2, width: 3 };
}

// Returns a trace that shades the area between the intervals' ends.
function band(trace, legendgroup) {
  const known = trace.x.map((_, n) => n).filter((n) => trace.low[n] !== null), back = known.toReversed();
  return {
    x: [...known, ...back].map((n) => trace.x[n]),
    y: [...known.map((n) => trace.low[n]), ...back.map((n) => trace.high[n])],
    mode: "none", fill: "toself", fillcolor: `${trace.colour}26`, hoverinfo: "skip", showlegend: false, legendgroup,
  };
}

function tracesOf(chart, trace) {
  const shared = { name: plain(trace.name), legendgroup: trace.name, showlegend: trace.in_legend, x: trace.x.map(plain), y: trace.y, marker: { color: trace.colour } };
  if (trace.notes.length) Object.assign(shared, { hovertext: trace.notes.map(plain), hoverinfo: "text" });
  if (chart.kind === "ranking") return [{ ...shared, type: "bar", orientation: "h", x: shared.y, y: shared.x, width: 0.6, error_x: errorBars(trace) }];
  if (chart.kind === "bars") return [{ ...shared, type: "bar", x: shared.x.map((name) => name.replaceAll(" ", "<br>")) }];
  const modes = { lines: trace.line !== "none", markers: trace.marker !== "none" };
  const curve = {
    ...shared,
    mode: Object.keys(modes).filter((mode) => modes[mode]).join("+"),
    line: { color: trace.colour, dash: DASHES[trace.line], width: trace.minor ? 1 : 1.8 },
    marker: { color: trace.colour, symbol: SYMBOLS[trace.marker], size: trace.minor ? 4 : 7 },
  };
  const banded = trace.low.length > 1 && chart.kind === "curves";
  return banded ? [band(trace, trace.name), curve] : [{ ...curve, error_y: { ...errorBars(trace), color: trace.colour } }];
}

// Returns the labels of the points, as they were placed for the widest plot that fits. A hidden trace has none.
function annotationsOf(chart, width, hidden = []) {
  const [, placed] = chart.placements.findLast(([leastWidth]) => leastWidth <= width) ?? chart.placements[0] ?? [0, []];
  return placed.filter(({ label }) => !hidden.includes(label.trace)).map(({ label, x, y }) => ({
    text: label.is_best ? `<b>${plain(label.text)}</b>` : plain(label.text), font: { color: label.colour, size: 11 }, borderpad: 1,
    x: label.x, y: label.y, ax: x, ay: y, axref: "x", ayref: "y", arrowhead: 0, arrowwidth: 0.6, arrowcolor: label.colour, standoff: 4,
  }));
}

function layoutOf(chart, width) {
  const axis = (title, more) => ({ title: { text: plain(title), standoff: 6 }, automargin: true, showline: true, linecolor: "#8a939c", gridcolor: "#eceff2", zeroline: false, ticks: "outside", ...more });
  const names = chart.traces.filter((trace) => trace.in_legend).map((trace) => trace.name);
  const perLine = Math.max(1, Math.floor(width / (6.5 * Math.max(0, ...names.map((name) => name.length)) + 50)));
  const legend = names.length > 1 ? 20 * Math.ceil(Math.min(names.length, 16) / perLine) + 10 : 0;
  const type = chart.kind !== "curves" ? "category" : chart.log_x ? "log" : "linear";
  const x = axis(chart.x_title, { type, ...(chart.x_range && { range: [...chart.x_range] }), ...(chart.x_ticks.length && { tickvals: chart.x_ticks }), ...(chart.kind === "bars" && { tickangle: 0, tickfont: { size: width < 450 ? 10 : 12 } }) });
  const y = axis(chart.y_title, chart.y_range && { range: [...chart.y_range] });
  const sideways = chart.kind === "ranking";
  return {
    width,
    height: sideways ? 70 + 34 * chart.traces.length : (chart.placements.length ? LABELLED_HEIGHT : Math.min(460, Math.max(290, 0.58 * width))) + legend,
    xaxis: sideways ? { ...y, zeroline: true } : x,
    yaxis: sideways ? { ...x, autorange: "reversed" } : y,
    annotations: annotationsOf(chart, width),
    barmode: sideways ? "overlay" : "group",
    showlegend: legend > 0,
    legend: { orientation: "h", x: 0, y: 0, xref: "container", yref: "container", yanchor: "bottom", tracegroupgap: 0, font: { size: 12 } },
    margin: { l: 50, r: 22, t: 24, b: 44 },
    font: { family: "Helvetica, Arial, sans-serif", size: 13, color: "#1c2127" },
    hovermode: "closest",
    dragmode: TOUCH ? false : "zoom",
  };
}

async function drawChart(chart) {
  const figure = element(chart.name), box = figure.querySelector(".chart");
  const data = chart.traces.flatMap((trace) => tracesOf(chart, trace));
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d"]];
  await Plotly.newPlot(box, data, layoutOf(chart, box.clientWidth), { modeBarButtons, displaylogo: false, showTips: false });
  const sized = (width) => {
    const hidden = box.data.filter((trace) => trace.visible === "legendonly").map((trace) => trace.legendgroup);
    return { width, height: layoutOf(chart, width).height, annotations: annotationsOf(chart, width, hidden) };
  };
  box.on("plotly_restyle", () => Plotly.relayout(box, sized(box.layout.width)));
  new ResizeObserver(() => {
    if (box.clientWidth > 0 && box.clientWidth !== box.layout.width) Plotly.relayout(box, sized(box.clientWidth));
  }).observe(box);
  // The buttons download the chart with its current zoom and visible traces, at a size independent of the screen.
  for (const button of figure.querySelectorAll(".downloads button")) {
    button.addEventListener("click", () => {
      const layout = { ...box.layout, ...sized(chart.wide ? PAPER_WIDTH.wide : PAPER_WIDTH.usual) }, { width, height } = layout;
      Plotly.downloadImage({ data: box.data, layout }, { format: button.value, filename: chart.name, width, height, scale: button.value === "png" ? 4 : 1 });
    });
  }
}

Promise.all([viewerReady, ...JSON.parse(element("charts").textContent).map(drawChart)]).then(() => {
  goToLinked();
  document.body.dataset.plotted = "";
});
