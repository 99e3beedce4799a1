// Sorts and filters the table of runs, and leads from the ticked rows to their comparison.
{
  const byId = (id) => document.getElementById(id);
  const table = byId("runs");
  const body = table.tBodies[0];
  const rows = [...body.rows]; // newest first, whatever the table's order
  const texts = rows.map((row) => row.textContent.toLowerCase());
  const boxes = [...body.querySelectorAll("input")];
  const collator = new Intl.Collator("en", { numeric: true });

  // Returns the rows in a column's order. Equal rows stay newest first.
  const sorted = (heading, sign) => {
    if (heading.dataset.order === "time") return sign < 0 ? rows : [...rows].reverse();
    if (heading.dataset.order === "score") {
      // Each set of held-out data keeps its place, since scores compare only within one.
      const scored = rows.filter((row) => row.dataset.place);
      scored.sort((a, b) => a.dataset.place - b.dataset.place || sign * (a.dataset.badness - b.dataset.badness));
      return [...scored, ...rows.filter((row) => !row.dataset.place)];
    }
    const keys = new Map(rows.map((row) => [row, row.cells[heading.cellIndex].textContent.trim()]));
    return [...rows].sort((a, b) => sign * collator.compare(keys.get(a), keys.get(b)));
  };

  // While the rows are ranked, a rule parts each set of held-out data from the one above.
  const markSets = () => {
    const isRanked = table.querySelector("[aria-sort]").dataset.order === "score";
    const shown = [...body.rows].filter((row) => !row.hidden);
    shown.forEach((row, at) => {
      const startsSet = at > 0 && row.dataset.place !== shown[at - 1].dataset.place;
      row.classList.toggle("starts-set", isRanked && startsSet);
    });
  };

  const sort = (heading) => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    const isNew = !heading.hasAttribute("aria-sort");
    const chosen = isNew && heading.dataset.order === "time" ? -1 : sign;
    table.querySelector("[aria-sort]").removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", chosen > 0 ? "ascending" : "descending");
    body.replaceChildren(); // moving rows out of a table one by one is several times slower
    body.append(...sorted(heading, chosen));
    markSets();
  };

  const filter = () => {
    const words = byId("filter").value.toLowerCase().split(/\s+/);
    const kind = byId("kind").value || "*";
    rows.forEach((row, at) => {
      row.hidden = !row.matches(kind) || !words.every((word) => texts[at].includes(word));
    });
    const shown = rows.filter((row) => !row.hidden).length;
    byId("count").textContent = `${shown.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows`;
    markSets();
  };

  const advise = (count, isServed, most) => {
    if (count < 2) return "Tick two rows for their diff, or more for their curves.";
    if (count > most) return `${count} are ticked, and a chart tells at most ${most} apart.`;
    if (isServed) return `${count} are ticked.`;
    return count === 2 ? "For their diff, run" : "For their curves, open this page through kilnline serve.";
  };

  const showTicked = () => {
    // A run has a row for each branch. The oldest comes first, and so is side a of a diff.
    const bySide = new Map(boxes.filter((box) => box.checked).map((box) => [box.name, box]));
    const ticked = [...bySide.values()].reverse();
    const count = ticked.length;
    const { page, most } = byId("ticked").dataset;
    byId("advice").textContent = advise(count, Boolean(page), most);
    byId("clear").hidden = count === 0;
    byId("compare").hidden = !page || count < 2 || count > most;
    byId("compare").textContent = count === 2 ? "Show their diff" : "Show their curves";
    byId("compare").href = `${page}?${ticked.map((box) => box.name).join("&")}`;
    byId("command").hidden = Boolean(page) || count !== 2;
    const names = ticked.map((box) => box.dataset.argument).join(" ");
    byId("command").textContent = `kilnline diff ${names} --html diff.html`;
  };

  for (const heading of table.querySelectorAll("th")) {
    heading.addEventListener("click", () => sort(heading));
  }
  byId("filter").addEventListener("input", filter);
  byId("kind").addEventListener("input", filter);
  body.addEventListener("change", ({ target }) => {
    for (const box of boxes) if (box.name === target.name) box.checked = target.checked;
    showTicked();
  });
  byId("clear").addEventListener("click", () => {
    for (const box of boxes) box.checked = false;
    showTicked();
  });
  // By then, a browser that came back to this page has restored its fields.
  addEventListener("pageshow", () => {
    filter();
    showTicked();
  });
}
