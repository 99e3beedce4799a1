// Shows the values under the pointer in a line chart's legend, and singles out an entry's lines.
for (const chart of document.querySelectorAll("[data-readings]")) {
  const readings = JSON.parse(chart.dataset.readings);
  const plot = chart.querySelector(".plot");
  const cursor = chart.querySelector(".cursor");
  const outputs = chart.querySelectorAll(".x-label output, .legend output");
  const show = ([place, ...values]) => {
    cursor.hidden = place === undefined;
    cursor.style.left = `${place}%`;
    outputs.forEach((output, at) => (output.textContent = values[at] ?? ""));
  };
  plot.addEventListener("pointerleave", () => show([]));
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const distance = ([place]) => Math.abs(place - (100 * (event.clientX - box.left)) / box.width);
    show(readings.reduce((best, next) => (distance(next) < distance(best) ? next : best), readings[0]) ?? []);
  });
  const groups = chart.querySelectorAll("[data-series]");
  const single = (at) =>
    groups.forEach((group) => group.classList.toggle("dimmed", at !== null && +group.dataset.series !== at));
  chart.querySelectorAll(".legend li[class]").forEach((entry, at) => {
    entry.addEventListener("mouseenter", () => single(at));
    entry.addEventListener("mouseleave", () => single(null));
  });
}
