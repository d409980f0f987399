// Sorts a table's rows by the column whose heading is clicked. A second click reverses the order.

function compareCells(one, other) {
  const [first, second] = [one, other].map((text) => Number.parseFloat(text.replace(/^\[/, "")));
  return Number.isNaN(first + second) ? one.localeCompare(other, undefined, { numeric: true }) : first - second;
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], textOf = (row) => row.cells[heading.cellIndex].textContent;
  const isKey = heading.matches(".key, .name"), ascending = heading.ariaSort ? heading.ariaSort === "descending" : isKey;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";
  const rows = [...body.rows], filled = rows.filter(textOf);
  filled.sort((one, other) => (ascending ? 1 : -1) * compareCells(textOf(one), textOf(other)));
  body.append(...filled, ...rows.filter((row) => !textOf(row)));
}

for (const button of document.querySelectorAll("th button")) button.addEventListener("click", () => sortBy(button.parentElement));
